"""Taking the prompt out of two responses that each begin with it."""

import re
from os.path import commonprefix

from onetrunk.errors import UsageError
from onetrunk.rows.record import Messages

_HUMAN = re.compile(r"(^|\n\n)Human:")
_ASSISTANT = "\n\nAssistant:"


def split_texts(chosen: str, rejected: str) -> tuple[str, str, str]:
    """The shared prompt and the two remainders."""
    shared = commonprefix([chosen, rejected])  # noqa: RUF071 (by character is what is meant)
    if _ASSISTANT in shared and _HUMAN.search(shared):
        cut = shared.rindex(_ASSISTANT) + len(_ASSISTANT)
    else:
        cut = _word_boundary(chosen, rejected, len(shared))
    return chosen[:cut], chosen[cut:], rejected[cut:]


def _word_boundary(chosen: str, rejected: str, shared: int) -> int:
    """The end of the last shared word that both texts go on from.

    Tokenizers join a space to the word after it, so the space goes to the remainders.
    """
    last = min(shared, len(chosen.rstrip()) - 1, len(rejected.rstrip()) - 1)
    for cut in range(last, 0, -1):
        if chosen[cut].isspace() and rejected[cut].isspace() and not chosen[cut - 1].isspace():
            return cut
    return 0


def split_chats(chosen: str | Messages, rejected: str | Messages) -> tuple[Messages, str, str]:
    """The shared turns and the two last replies."""
    if isinstance(chosen, str) or isinstance(rejected, str):
        raise UsageError("one of 'chosen' and 'rejected' is a whole chat, and the other is not.")
    for name, chat in (("chosen", chosen), ("rejected", rejected)):
        if chat[-1]["role"] != "assistant":
            raise UsageError(f"the chat in {name!r} should end with an assistant message.")
    if chosen[:-1] != rejected[:-1]:
        raise UsageError(
            "the chats in 'chosen' and 'rejected' should differ only in their last message. "
            "Cut both after the first reply that differs."
        )
    return chosen[:-1], chosen[-1]["content"], rejected[-1]["content"]
