"""Token ids on which to compare two ways of running a model."""

from typing import Any

_PAST_SPECIAL_TOKENS = 2000


def first_ordinary_id(model: Any) -> int:
    """Vocabularies open with tokens that were hardly trained, on which rounding can be a hundred
    times as large as on text. A toy vocabulary has no room to get past them."""
    vocabulary = getattr(model.config.get_text_config(decoder=True), "vocab_size", 0)
    return _PAST_SPECIAL_TOKENS if vocabulary > 2 * _PAST_SPECIAL_TOKENS else 0
