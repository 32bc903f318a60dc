"""Token ids in flat arrays, kept on disk under a hash of all that decided them."""

import hashlib
import json
import logging
import os
from array import array
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from pathlib import Path
from shutil import rmtree
from tempfile import TemporaryDirectory
from typing import Self

import numpy as np
import transformers
from transformers import PreTrainedTokenizerBase

from onetrunk.types import Example, Extent, Text

logger = logging.getLogger(__name__)

_ARRAYS = ("ids", "part_edges", "example_edges", "row_indices")


@dataclass(frozen=True)
class TokenTable:
    ids: np.ndarray  # every part of every text, end to end
    part_edges: np.ndarray  # offsets into `ids`
    example_edges: np.ndarray  # offsets into `part_edges`
    row_indices: np.ndarray  # the row that each example came from
    notes: Mapping[str, int]

    @classmethod
    def of(cls, examples: Iterable[tuple[int, Example]], notes: Mapping[str, int]) -> Self:
        ids, part_edges, example_edges, rows = array("i"), [0], [0], []
        for row, example in examples:
            for part in (part for text in example for part in text):
                ids.extend(part)
                part_edges.append(len(ids))
            example_edges.append(len(part_edges) - 1)
            rows.append(row)
        indices = (np.array(values, np.int64) for values in (part_edges, example_edges, rows))
        return cls(np.asarray(ids), next(indices), next(indices), next(indices), dict(notes))

    @classmethod
    def load(cls, name: str) -> Self | None:
        """Memory-mapped. An entry that is absent or damaged is a miss."""
        folder = _cache_folder() / name
        try:
            arrays = {key: np.load(folder / f"{key}.npy", mmap_mode="r") for key in _ARRAYS}
            return cls(**arrays, notes=json.loads((folder / "notes.json").read_text()))
        except (OSError, ValueError, EOFError):
            return None

    def stored(self, name: str) -> Self:
        """The same table, on disk. The entry appears whole or not at all."""
        parent = _cache_folder()
        try:
            parent.mkdir(parents=True, exist_ok=True)
            with TemporaryDirectory(dir=parent, prefix=".writing-") as scratch:
                stage = Path(scratch, name)
                stage.mkdir()
                for key in _ARRAYS:
                    np.save(stage / f"{key}.npy", getattr(self, key))
                (stage / "notes.json").write_text(json.dumps(self.notes))
                if self.load(name) is None:  # another run may have got there first
                    rmtree(parent / name, ignore_errors=True)
                    stage.rename(parent / name)
        except OSError as error:
            logger.warning(f"Token ids are not cached, since {parent} cannot be written: {error}")
        return self.load(name) or self

    def __len__(self) -> int:
        return len(self.row_indices)

    def __getitem__(self, index: int) -> Example:
        edges = self.part_edges[self.example_edges[index] : self.example_edges[index + 1] + 1]
        parts = [self.ids[start:end].tolist() for start, end in pairwise(edges)]
        size = len(Text._fields)
        return [Text(*parts[at : at + size]) for at in range(0, len(parts), size)]

    def __iter__(self) -> Iterator[Example]:
        return (self[index] for index in range(len(self)))

    @property
    def most_texts(self) -> int:
        """In one example."""
        return int(np.diff(self.example_edges).max()) // len(Text._fields)

    @property
    def extent(self) -> Extent:
        prompts, responses, _ = np.diff(self.part_edges).reshape(-1, len(Text._fields)).T
        totals = prompts + responses
        return Extent(*map(int, (prompts.max(), responses.max(), totals.max(), totals.min())))


def fingerprint(
    contents: Iterable[object], settings: object, tokenizer: PreTrainedTokenizerBase
) -> str:
    digest = hashlib.sha256(_code())
    for content in contents:
        digest.update(_serialised(content))
    digest.update(_serialised([settings, transformers.__version__, _behaviour(tokenizer)]))
    return digest.hexdigest()[:32]


def _serialised(value: object) -> bytes:
    return json.dumps(value, default=str).encode() + b"\n"


def _behaviour(tokenizer: PreTrainedTokenizerBase) -> object:
    if tokenizer.is_fast:
        rules = json.loads(tokenizer.backend_tokenizer.to_str())
        rules |= {"truncation": None, "padding": None}  # left over from the last call
    else:
        rules = sorted(tokenizer.get_vocab().items())
    wrapping = tokenizer("A b", text_target="A b")
    names = type(tokenizer).__name__, tokenizer.special_tokens_map, tokenizer.chat_template
    return rules, tokenizer.split_special_tokens, dict(wrapping), names


@cache
def _code() -> bytes:
    """The encoders themselves, so that no change to them can be served stale ids."""
    package = Path(__file__).parent
    files = [*sorted(package.glob("*.py")), package.parent / "template.py"]
    return b"".join(file.read_bytes() for file in files)


def _cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "onetrunk")
    return Path(os.environ.get("ONETRUNK_CACHE") or default).expanduser() / "tokens"
