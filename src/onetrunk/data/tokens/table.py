"""Token ids in flat arrays, cached on disk under a hash of all that decided them."""

import hashlib
import json
import logging
import os
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache
from io import BytesIO
from itertools import islice, pairwise
from pathlib import Path
from shutil import copyfileobj, rmtree
from tempfile import TemporaryDirectory, TemporaryFile
from typing import IO, Self

import numpy as np
import transformers
from transformers import PreTrainedTokenizerBase

from onetrunk.core.files import checksum
from onetrunk.core.types import Example, Extent, Text

logger = logging.getLogger(__name__)

Encoded = tuple[Example, set[str]]  # what a row became, which may be nothing, and notes on it

_HELD_IDS = 2**18


_INDICES = ("part_edges", "largest_ids", "example_edges", "row_indices")
_CHECKSUMS = "checksums.txt"
_JSON = json.JSONEncoder(default=str)


@dataclass(frozen=True)
class TokenTable:
    ids: np.ndarray  # every part of every text, end to end
    part_edges: np.ndarray  # offsets into `ids`
    largest_ids: np.ndarray  # of each part
    example_edges: np.ndarray  # offsets into `part_edges`
    row_indices: np.ndarray  # the row that each example came from
    notes: Mapping[str, int]

    @classmethod
    def of(cls, encoded: Iterable[Encoded]) -> Self:
        memory = BytesIO()
        table = cls.stream_into(encoded, memory)
        return replace(table, ids=np.frombuffer(memory.getbuffer(), np.int32))

    @classmethod
    def stream_into(cls, encoded: Iterable[Encoded], file: IO[bytes]) -> Self:
        """Build a table without its ids, which go to the file as they come."""
        ids, largest, rows = array("i"), array("i"), array("q")
        part_edges, example_edges = array("q", [0]), array("q", [0])
        notes: Counter[str] = Counter()
        for row, (example, noted) in enumerate(encoded):
            for note in noted:
                notes[note] += 1
            for text in example:
                for part in text:
                    ids.fromlist(part)
                    part_edges.append(part_edges[-1] + len(part))
                    largest.append(max(part) if part else 0)
            if example:
                example_edges.append(len(largest))
                rows.append(row)
            if len(ids) >= _HELD_IDS:
                file.write(ids)
                del ids[:]
        file.write(ids)
        return cls(
            np.empty(0, np.int32),
            np.asarray(part_edges),
            np.asarray(largest),
            np.asarray(example_edges),
            np.asarray(rows),
            dict(notes),
        )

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
        """The largest number of texts in one example."""
        return int(np.diff(self.example_edges).max()) // len(Text._fields)

    @property
    def extent(self) -> Extent:
        prompts, responses, _ = np.diff(self.part_edges).reshape(-1, len(Text._fields)).T
        totals = prompts + responses
        return Extent(*map(int, (prompts.max(), responses.max(), totals.max(), totals.min())))

    @property
    def extremes(self) -> list[int]:
        """The examples with the longest prompt, response and text, and with the largest ids."""
        if not self:
            return []
        size = len(Text._fields)
        prompts, responses, _ = np.diff(self.part_edges).reshape(-1, size).T
        measures = prompts, responses, prompts + responses, *self.largest_ids.reshape(-1, size).T
        first_parts = [size * int(measure.argmax()) for measure in measures]
        return sorted({int(at) - 1 for at in self.example_edges.searchsorted(first_parts, "right")})


def load_table(name: str) -> TokenTable | None:
    """Memory-map a cache entry. Return None if it is absent, or not as it was written."""
    folder = _cache_folder() / name
    try:
        if (folder / _CHECKSUMS).read_text() != _list_checksums(folder):
            return None
        arrays = {key: np.load(folder / f"{key}.npy", mmap_mode="r") for key in ("ids", *_INDICES)}
        return TokenTable(**arrays, notes=json.loads((folder / "notes.json").read_text()))
    except (OSError, ValueError, EOFError):
        return None


def store_table(name: str, encoded: Iterable[Encoded]) -> TokenTable | None:
    """Write a cache entry atomically and map it. Return None if it cannot be written."""
    parent = _cache_folder()
    try:
        parent.mkdir(parents=True, exist_ok=True)
        # The file has no name, so a run that is killed while it tokenises leaves nothing.
        with TemporaryFile(dir=parent) as ids:
            table = TokenTable.stream_into(encoded, ids)
            with TemporaryDirectory(dir=parent, prefix=".writing-") as scratch:
                stage = Path(scratch, name)
                _write(stage, table, ids)
                if load_table(name) is None:  # another run may have got there first
                    rmtree(parent / name, ignore_errors=True)
                    stage.rename(parent / name)
    except OSError as error:
        logger.warning(f"Token ids are not cached, since {parent} cannot be written: {error}")
    return load_table(name)


def _write(folder: Path, table: TokenTable, ids: IO[bytes]) -> None:
    folder.mkdir()
    with (folder / "ids.npy").open("wb") as file:
        header = np.lib.format.header_data_from_array_1_0(table.ids)
        np.lib.format.write_array_header_1_0(file, header | {"shape": (int(table.part_edges[-1]),)})
        ids.seek(0)
        copyfileobj(ids, file)
    for key in _INDICES:
        np.save(folder / f"{key}.npy", getattr(table, key))
    (folder / "notes.json").write_text(json.dumps(table.notes))
    (folder / _CHECKSUMS).write_text(_list_checksums(folder))


def _list_checksums(folder: Path) -> str:
    files = ["ids.npy", *(f"{key}.npy" for key in _INDICES), "notes.json"]
    return "\n".join([folder.name, *(f"{checksum(folder / file)} {file}" for file in files)])


def fingerprint(
    contents: Iterable[object], settings: object, tokenizer: PreTrainedTokenizerBase
) -> str:
    digest = hashlib.sha256(_read_encoder_code())
    remaining = iter(contents)
    while block := list(islice(remaining, 64)):
        digest.update(repr(block).encode(errors="surrogatepass"))  # in JSON, 19.90 would be 19.9
    digest.update(_serialise([settings, transformers.__version__, _behaviour(tokenizer)]))
    return digest.hexdigest()[:32]


def _serialise(value: object) -> bytes:
    return _JSON.encode(value).encode() + b"\n"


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
def _read_encoder_code() -> bytes:
    """Read the encoders' source, so that no change to them can be served stale ids."""
    package = Path(__file__).parent
    files = [*sorted(package.glob("*.py")), package.parents[1] / "core" / "template.py"]
    return b"".join(file.read_bytes() for file in files)


def _cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "onetrunk")
    return Path(os.environ.get("ONETRUNK_CACHE") or default).expanduser() / "tokens"
