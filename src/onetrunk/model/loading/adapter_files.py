"""What a stored adapter's files say of the model that it fits."""

import json
from pathlib import Path
from typing import Any

from onetrunk.model.loading.identity import ModelFiles
from onetrunk.model.loading.lora import is_named
from onetrunk.model.loading.stored_weights import read_shapes

_PEFT_PREFIX = "base_model.model."
_TABLES = {
    *("embed_tokens", "wte", "shared", "embed_in", "word_embeddings", "embeddings"),
    *("lm_head", "embed_out"),
}
_SCORE_HEADS = ("score.", "classifier.", "classification_head.")


class AdapterFiles:
    def __init__(self, config: Path, files: ModelFiles) -> None:
        self.settings: dict[str, Any] = json.loads(config.read_text(encoding="utf-8"))
        shapes = read_shapes(files.weight_paths())
        self._shapes = {name.removeprefix(_PEFT_PREFIX): shape for name, shape in shapes.items()}

    @property
    def is_classifier(self) -> bool:
        return self.settings.get("task_type") == "SEQ_CLS"

    @property
    def whole_modules(self) -> list[str]:
        return self.settings.get("modules_to_save") or []

    @property
    def labels(self) -> int | None:
        """The number of outputs of the score head that it holds, if it holds one."""
        heads = [shape for name, shape in self._shapes.items() if name.startswith(_SCORE_HEADS)]
        return min((shape[0] for shape in heads if len(shape) == 2), default=None)

    @property
    def vocabulary(self) -> int | None:
        """The number of rows of the embedding or the head that it holds, if it holds either."""
        return next(iter(self._find_tables().values()), None)

    @property
    def has_base_tables(self) -> bool:
        """Whether it holds an embedding or a head that replaces the base's, and does not train."""
        whole = [*self.whole_modules, *(self.settings.get("modules_to_tie") or ())]
        return any(not is_named(path, whole) for path in self._find_tables())

    def _find_tables(self) -> dict[str, int]:
        paths = {
            name.removesuffix(".weight").removesuffix(".base_layer"): shape[0]
            for name, shape in self._shapes.items()
            if len(shape) == 2
        }
        return {path: rows for path, rows in paths.items() if is_named(path, _TABLES)}

    @property
    def unties_head(self) -> bool:
        """Whether merging it may make the head differ from the embedding."""
        paths = (name for name in self._shapes if "trainable_tokens" not in name)
        return any(_TABLES.intersection(path.split(".")) for path in paths)

    @property
    def fits_text_class(self) -> bool:
        """Whether it was trained on a vision-language checkpoint loaded as a text model."""
        return any(name.startswith("model.layers.") for name in self._shapes)
