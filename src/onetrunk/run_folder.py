"""The folder that a run writes."""

import json
import math
import shutil
from collections.abc import Iterable, Mapping
from itertools import count
from pathlib import Path
from typing import Any, Self

from onetrunk.config.schema import Config
from onetrunk.config.writing import write_config
from onetrunk.errors import UsageError
from onetrunk.layout import RUNS, SAVED_MODELS

_CONTENTS = ("config.yaml", "metrics.jsonl", "samples.jsonl", *SAVED_MODELS, "data")


def require_unused(folder: Path | None) -> None:
    if folder is not None and (found := [name for name in _CONTENTS if (folder / name).exists()]):
        raise UsageError(
            f"run.dir: {folder} already holds {found[0]}. Choose another folder with --run.dir, "
            "or remove this one."
        )


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.model = path / "model"
        self.best = path / "best"

    @classmethod
    def create(cls, config: Config) -> Self:
        require_unused(config.run.dir)
        try:
            path = config.run.dir or _next_free(Path(RUNS), config.method.name)
            path.mkdir(parents=True, exist_ok=True)
            write_config(config, path)
        except OSError as error:
            raise UsageError(
                f"run.dir: cannot write {error.filename}: {error.strerror}."
            ) from error
        return cls(path)

    def log_metrics(self, metrics: Mapping[str, float]) -> None:
        self._append("metrics.jsonl", [_finite(metrics)])

    def log_best(self, record: Mapping[str, Any]) -> None:
        text = json.dumps(_finite(record), indent=2)
        (self.best / "evaluation.json").write_text(f"{text}\n", encoding="utf-8")

    def log_samples(self, samples: Iterable[Mapping[str, Any]]) -> None:
        self._append("samples.jsonl", samples)

    def discard(self) -> None:
        """Removes what a run wrote that never got going, so that the same command can run again."""
        for name in _CONTENTS:
            if (self.path / name).is_dir():
                shutil.rmtree(self.path / name)
            (self.path / name).unlink(missing_ok=True)
        if not any(self.path.iterdir()) and self.path.absolute() != Path.cwd():
            self.path.rmdir()

    def _append(self, name: str, records: Iterable[Mapping[str, Any]]) -> None:
        with (self.path / name).open("a", encoding="utf-8") as file:
            for record in records:
                file.write(json.dumps(record, ensure_ascii=False, default=str) + "\n")


def _finite(record: Mapping[str, Any]) -> dict[str, Any]:
    """JSON has no NaN."""
    return {
        name: None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in record.items()
    }


def _next_free(parent: Path, stem: str) -> Path:
    parent.mkdir(exist_ok=True)
    for number in count(1):
        try:
            (parent / f"{stem}-{number}").mkdir()
        except FileExistsError:
            continue
        break
    return parent / f"{stem}-{number}"
