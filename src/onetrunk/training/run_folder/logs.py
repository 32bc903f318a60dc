"""A JSON Lines file whose lines each belong to a step."""

import json
import math
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from onetrunk.core.files import sync, writing


class Log:
    def __init__(self, path: Path) -> None:
        self._path = path

    def append(self, records: Iterable[Mapping[str, Any]]) -> None:
        lines = (json.dumps(finite(r), ensure_ascii=False, default=str) + "\n" for r in records)
        with writing(self._path), self._path.open("ab") as file:
            # Half of a surrogate pair comes out as the escape that JSON has for it.
            file.write("".join(lines).encode(errors="backslashreplace"))

    def sync(self) -> None:
        if self._path.exists():
            with writing(self._path):
                sync(self._path)

    def cut_after(self, step: int) -> None:
        """Drops the lines that a resumed run will write again, and one that was left unfinished."""
        if not self._path.exists():
            return
        end = 0
        with self._path.open("rb") as file:
            for line in file:
                if not line.endswith(b"\n") or _parsed(line).get("step", step) > step:
                    break
                end += len(line)
        with writing(self._path):
            os.truncate(self._path, end)

    def records(self) -> list[dict[str, Any]]:
        with suppress(FileNotFoundError), self._path.open("rb") as file:
            return [record for line in file if (record := _parsed(line))]
        return []


def finite(record: Mapping[str, Any]) -> dict[str, Any]:
    """JSON has no NaN."""
    return {
        name: None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in record.items()
    }


def _parsed(line: bytes) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(record := json.loads(line), dict):
            return record
    return {}
