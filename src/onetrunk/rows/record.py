"""The vocabulary of the package."""

from typing import Any, Literal, get_args

# The same as in onetrunk.types, which imports torch.
Row = dict[str, Any]
Messages = list[dict[str, Any]]

Purpose = Literal["prompts", "demonstrations", "pairs"]
Standard = Literal["prompt", "completion", "references", "chosen", "rejected", "messages", "text"]
STANDARD_COLUMNS: tuple[str, ...] = get_args(Standard)
REPLIES = ("completion", "chosen", "rejected")
