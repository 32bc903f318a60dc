"""Token tables on disk, under a hash of all that decided them."""

import hashlib
import json
import logging
import os
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from shutil import copyfileobj, rmtree
from tempfile import TemporaryDirectory, TemporaryFile
from typing import IO

import numpy as np
import transformers
from transformers import PreTrainedTokenizerBase

from onetrunk.data.tokens.table import Encoded, TokenTable

logger = logging.getLogger(__name__)

_INDICES = ("part_edges", "largest_ids", "example_edges", "row_indices")
_JSON = json.JSONEncoder(default=str)


def load_table(name: str) -> TokenTable | None:
    """Memory-mapped. An entry that is absent or damaged is a miss."""
    folder = _cache_folder() / name
    try:
        arrays = {key: np.load(folder / f"{key}.npy", mmap_mode="r") for key in ("ids", *_INDICES)}
        return TokenTable(**arrays, notes=json.loads((folder / "notes.json").read_text()))
    except (OSError, ValueError, EOFError):
        return None


def store_table(name: str, encoded: Iterable[Encoded]) -> TokenTable | None:
    """The entry appears whole or not at all. None if it cannot be written."""
    parent = _cache_folder()
    try:
        parent.mkdir(parents=True, exist_ok=True)
        # The file has no name, so a run that is killed while it tokenises leaves nothing.
        with TemporaryFile(dir=parent) as ids:
            table = TokenTable.streamed(encoded, ids)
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


def fingerprint(
    contents: Iterable[object], settings: object, tokenizer: PreTrainedTokenizerBase
) -> str:
    digest = hashlib.sha256(_code())
    for content in contents:
        digest.update(_serialised(content))
    digest.update(_serialised([settings, transformers.__version__, _behaviour(tokenizer)]))
    return digest.hexdigest()[:32]


def _serialised(value: object) -> bytes:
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
def _code() -> bytes:
    """The encoders themselves, so that no change to them can be served stale ids."""
    package = Path(__file__).parent
    files = [*sorted(package.glob("*.py")), package.parents[1] / "core" / "template.py"]
    return b"".join(file.read_bytes() for file in files)


def _cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "onetrunk")
    return Path(os.environ.get("ONETRUNK_CACHE") or default).expanduser() / "tokens"
