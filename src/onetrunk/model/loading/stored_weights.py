"""Reading a model's weight files directly, and keeping frozen weights as they are in those."""

import json
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

Readers = dict[str, Callable[[], Tensor]]


def read_shapes(files: Iterable[Path]) -> dict[str, list[int]]:
    return {name: list(read().shape) for name, read in _open(files).items()}


def restore_unrounded(folder: Path, originals: Iterable[Path], prefix: str) -> None:
    """Give each saved weight that is only the rounding of a stored one its stored value again.

    `prefix` is the backbone's name, which the stored names may lack.
    """
    stored: Readers = {}
    with suppress(FileNotFoundError):  # the base was removed during the run
        stored = _open(originals)
    added = 0
    for file in sorted(folder.glob("*.safetensors")):
        saved = _open([file])
        if not (exact := dict(_find_unrounded(saved, stored, prefix))):
            continue
        added += sum(weight.nbytes - saved[name]().nbytes for name, weight in exact.items())
        weights = {name: read() for name, read in saved.items()} | exact
        save_file(weights, rewritten := file.with_suffix(".exact"), {"format": "pt"})
        rewritten.replace(file)
    if added and (index := folder / "model.safetensors.index.json").is_file():
        listing = json.loads(index.read_text("utf-8"))
        listing["metadata"]["total_size"] += added
        index.write_text(json.dumps(listing, indent=2), "utf-8")


def _find_unrounded(saved: Readers, stored: Readers, prefix: str) -> Iterator[tuple[str, Tensor]]:
    for name, read in saved.items():
        if (
            read_original := stored.get(name) or stored.get(name.removeprefix(f"{prefix}."))
        ) is None:
            continue
        weight, original = read(), read_original()
        if weight.dtype == original.dtype == torch.float32:
            # A norm is held in fp32, but may have been loaded in 16 bits.
            dtypes = [torch.bfloat16, torch.float16] if weight.ndim == 1 else []
        else:
            is_rounded = weight.dtype != original.dtype and weight.dtype.itemsize == 2
            dtypes = [weight.dtype] if is_rounded and original.is_floating_point() else []
        is_same = (torch.equal(original.to(low).to(weight.dtype), weight) for low in dtypes)
        if any(is_same) and not torch.equal(weight.to(original.dtype), original):
            yield name, original.contiguous()


def _open(files: Iterable[Path]) -> Readers:
    """Map the files into memory, so that a tensor takes no room until its values are read."""
    readers: Readers = {}
    for file in files:
        opened: Any
        if file.suffix == ".bin":
            mapped = zipfile.is_zipfile(file)  # the oldest format cannot be mapped
            opened = torch.load(file, "cpu", weights_only=True, mmap=mapped)
            readers |= {name: opened[name].clone for name in opened}
        else:
            opened = safe_open(file, "pt")
            readers |= {name: partial(opened.get_tensor, name) for name in opened.offset_keys()}
    return readers
