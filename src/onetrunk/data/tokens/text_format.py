"""How a model's texts were written in training. It is saved with the model's tokenizer."""

import logging
from typing import Any, Literal, Self

from transformers import PreTrainedTokenizerBase

from onetrunk.core.errors import UsageError
from onetrunk.core.types import Row
from onetrunk.data.columns.table import Rows
from onetrunk.data.config import TextFormat

logger = logging.getLogger(__name__)

_KEY = "onetrunk_text_format"
_VERSION = 1


class StoredFormat(TextFormat):
    # Each is None where the rows differed.
    prompts: Literal["text", "chat"] | None = None
    responses_open_with_space: bool | None = None

    @classmethod
    def of_data(cls, form: TextFormat, rows: Rows) -> Self:
        layouts = rows.layouts
        kinds = {"chat" if layout.is_chat else "text" for layout in layouts}
        spaces = {space for layout in layouts for space in layout.sides_open_with_space}
        habits: dict[str, set[Any]] = {"prompts": kinds, "responses_open_with_space": spaces}
        uniform = {key: found.pop() for key, found in habits.items() if len(found) == 1}
        return cls.model_validate(form.format_keys() | uniform)

    @classmethod
    def kept_by(cls, tokenizer: PreTrainedTokenizerBase) -> Self | None:
        stored = dict(tokenizer.init_kwargs.get(_KEY) or {})
        if stored and stored.pop("format_version", None) != _VERSION:
            raise UsageError(
                f"{tokenizer.name_or_path} was written by a later version of onetrunk. Upgrade."
            )
        return cls(**stored) if stored else None

    def hand_to(self, tokenizer: PreTrainedTokenizerBase) -> None:
        tokenizer.init_kwargs[_KEY] = {"format_version": _VERSION, **self.model_dump()}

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

    def as_in_training(self, row: Row, completion: str) -> tuple[Row, str]:
        """Rewrite a sample in the training's format, so that a policy's habits move no score."""
        prompt = row["prompt"]
        if self.prompts == "chat" and isinstance(prompt, str):
            row = {**row, "prompt": [{"role": "user", "content": prompt}]}
        elif self.prompts == "text" and not isinstance(prompt, str):
            row = {**row, "prompt": "\n".join(turn["content"] for turn in prompt)}
        if self.responses_open_with_space is False:
            return row, completion.lstrip()
        lacks_space = self.responses_open_with_space and not completion[:1].isspace()
        return row, f" {completion}" if lacks_space else completion
