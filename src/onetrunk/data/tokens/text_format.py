"""How a model's texts were written in training. It is saved with the model's tokenizer."""

import logging
from typing import Any, Literal, Self

from transformers import PreTrainedTokenizerBase

from onetrunk.core.errors import UsageError
from onetrunk.core.types import Row
from onetrunk.data.columns.table import Rows
from onetrunk.data.config import TextFormat
from onetrunk.data.tokens.chat_template import writes_date

logger = logging.getLogger(__name__)

_KEY = "onetrunk_text_format"
_VERSION = 2
_VERSION_1_KEYS = {
    *("format_version", "template", "max_prompt_tokens", "max_completion_tokens", "truncate"),
    *("prompts", "responses_open_with_space"),
}


class StoredFormat(TextFormat):
    # Each is None where the rows differed.
    prompts: Literal["text", "chat"] | None = None  # as the model read them
    responses_open_with_space: bool | None = None

    @classmethod
    def of_data(cls, form: TextFormat, rows: Rows, tokenizer: PreTrainedTokenizerBase) -> Self:
        as_read = {"chat": "chat", "text": "text", "none": None}
        if form.format_version == 1:
            as_read["none"] = "text"
        elif form.sends_as_chat(bool(tokenizer.chat_template)):
            as_read["text"] = "chat"
        kinds = {as_read[kind] for kind in rows.prompt_kinds}
        spaces = {space for layout in rows.layouts for space in layout.sides_open_with_space}
        habits: dict[str, set[Any]] = {"prompts": kinds, "responses_open_with_space": spaces}
        uniform = {key: found.pop() for key, found in habits.items() if len(found) == 1}
        keys = form.format_keys() | {"chat_template": None}  # the tokenizer has that itself
        if not writes_date(tokenizer):
            keys["date"] = None
        return cls.model_validate(keys | uniform)

    @classmethod
    def kept_by(cls, tokenizer: PreTrainedTokenizerBase) -> Self | None:
        stored = dict(tokenizer.init_kwargs.get(_KEY) or {})
        if stored and stored.get("format_version") not in range(1, _VERSION + 1):
            raise UsageError(
                f"{tokenizer.name_or_path} was written by a later version of onetrunk. Upgrade."
            )
        return cls(**stored) if stored else None

    def hand_to(self, tokenizer: PreTrainedTokenizerBase) -> None:
        keys = _VERSION_1_KEYS if self.format_version == 1 else None
        tokenizer.init_kwargs[_KEY] = self.model_dump(mode="json", include=keys)

    def prompting_keys(self) -> dict[str, Any]:
        """Return the keys under which the present version prompts the model as it was trained."""
        keys = self.format_keys() | {"format_version": _VERSION}
        if self.prompts == "text" and self.chat == "auto" and self.template is None:
            keys["chat"] = False
        return keys

    def warn_if_changed(self, tokenizer: PreTrainedTokenizerBase) -> None:
        earlier = self.kept_by(tokenizer)
        if earlier is None:
            return
        if earlier.template != self.template:
            logger.warning(
                f"data.template is {self.template!r}, but the model was trained with "
                f"{earlier.template!r}."
            )
        if {earlier.prompts, self.prompts} == {"text", "chat"}:
            logger.warning(f"Prompts are {self.prompts}, but the model learned {earlier.prompts}.")

    def as_in_training(self, row: Row, completion: str, has_chat_template: bool) -> tuple[Row, str]:
        """Rewrite a sample in the training's format, so that a policy's habits move no score."""
        prompt = row["prompt"]
        # Where the encoder itself makes a chat of a text, it knows one that is written out already.
        needs_turn = self.prompts == "chat" and not self.sends_as_chat(has_chat_template)
        if needs_turn and isinstance(prompt, str):
            row = {**row, "prompt": [{"role": "user", "content": prompt}]}
        elif self.prompts == "text" and not isinstance(prompt, str):
            row = {**row, "prompt": "\n".join(turn["content"] for turn in prompt)}
        if self.responses_open_with_space is False:
            return row, completion.lstrip()
        lacks_space = self.responses_open_with_space and not completion[:1].isspace()
        return row, f" {completion}" if lacks_space else completion
