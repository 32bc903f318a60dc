"""The vocabulary of the package."""

from typing import Any, Literal, get_args

# The same as in onetrunk.core.types, which imports torch.
Row = dict[str, Any]
Messages = list[dict[str, Any]]

Purpose = Literal["prompts", "demonstrations", "pairs", "rewarded"]
_Textual = Literal["prompt", "completion", "references", "chosen", "rejected", "messages", "text"]
Standard = Literal[_Textual, "reward"]
STANDARD_COLUMNS: tuple[str, ...] = get_args(_Textual)  # those that hold text
REPLIES = ("completion", "chosen", "rejected")
