"""Loading from the Hugging Face hub or from a folder, with failures a user can act on."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn
from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerBase

from onetrunk.core.errors import UsageError, is_out_of_memory
from onetrunk.core.files import MARKER, RUNS, holds_model
from onetrunk.model.loading.staging import finish_save
from onetrunk.model.patches.libraries import without_load_report, without_mapped_weights

Part = Literal["encoder", "decoder"]

# Left unsaid, transformers asks on the terminal whether to run a model's own code.
UNTRUSTING: dict[str, Any] = {"trust_remote_code": False}
# Left unsaid, it fetches kernels from the hub on a GPU, and some of those have no backward pass.
NO_HUB_KERNELS: dict[str, Any] = {"use_kernels": False}


def model_folder(name: str) -> str:
    """Resolve a run folder to its `model/`, and return any other name unchanged."""
    folder = Path(name)
    for saved in (folder, folder / "model"):
        finish_save(saved)
    is_run = holds_model(folder / "model") and not (folder / "config.json").exists()
    return str(folder / "model") if is_run else name


def _is_missing_folder(name: str) -> bool:
    """Recognise a missing local path, so that `runs/sft` is never fetched from the hub."""
    path = Path(name)
    is_local = path.is_absolute() or name.startswith(".") or path.parent == Path(RUNS)
    return is_local and not path.exists()


@contextmanager
def loading(key: str, name: str, *, can_trust: bool = True) -> Iterator[None]:
    """Turns a failure to load `name` into an error that names the config key it came from.

    `can_trust` says whether the section of that key has a way to let a model's own code run.
    """
    if _is_missing_folder(name):
        raise UsageError(
            f"{key}: cannot load {name!r}: there is no such folder. "
            "If an earlier stage makes it, train that first."
        )
    if Path(name, MARKER).is_file():
        raise UsageError(
            f"{key}: the run {name!r} has not saved its model. Finish it with --resume, or make a "
            "model of a checkpoint with `onetrunk export`."
        )
    try:
        yield
    except Exception as error:  # the loaders raise a dozen unrelated types for a bad file or option
        if isinstance(error, UsageError) or is_out_of_memory(error):
            raise
        if "trust_remote_code=True" in str(error):
            remedy = _how_to_trust(key) if can_trust else "Choose a model that transformers knows."
            raise UsageError(f"{key}: {name!r} needs its own code to be run. {remedy}") from error
        reason = " ".join(str(error).strip().splitlines()[:2])
        where = "the folder" if Path(name).is_dir() else "a hub id (there is no such folder)"
        raise UsageError(f"{key}: cannot load {name!r} as {where}. {reason}") from error


def _how_to_trust(key: str) -> str:
    section = key.removesuffix(".model") if key.startswith("rewards.") else "model.load_kwargs"
    return f"Read that code, and if you trust it, set --{section}.trust_remote_code true."


def load_tokenizer(
    key: str, name: str, *, can_trust: bool = True, **options: Any
) -> PreTrainedTokenizerBase:
    with loading(key, name, can_trust=can_trust):
        tokenizer = AutoTokenizer.from_pretrained(name, **UNTRUSTING | options)
    # Given a folder without tokenizer files, transformers returns a tokenizer with no vocabulary.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise UsageError(f"{key}: {name!r} has no tokenizer files. Save a tokenizer beside it.")
    return tokenizer


def load_weights(
    key: str, auto_class: Any, name: str | None, *, any_head: bool = False, **options: Any
) -> tuple[Any, set[str]]:
    """Load a model, by default in fp32. Return it and the names of its new weights.

    Only with `any_head` may there be such weights, and only in the head.
    """
    quiet = without_load_report() if any_head else nullcontext()
    with loading(key, name or "the model"), quiet, without_mapped_weights():
        model, report = auto_class.from_pretrained(
            name,
            output_loading_info=True,
            **{
                "dtype": torch.float32,
                "ignore_mismatched_sizes": any_head,
                **UNTRUSTING,
                **options,
                **NO_HUB_KERNELS,
            },
        )
    new = {*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])}
    head = head_weights(model) if any_head else {}
    if missing := sorted(new.difference(head)):
        raise UsageError(
            f"{key}: {name!r} was not trained as a {type(model).__name__}: it has no weights for "
            f"{', '.join(missing[:3])}{' and others' if len(missing) > 3 else ''}."
        )
    return model, new


def head_weights(model: Any) -> dict[str, nn.Parameter]:
    """Return the weights outside the backbone, and BERT's pooler, which is often not stored."""
    pooler = getattr(model.base_model, "pooler", None) or nn.Identity()
    backbone = set(model.base_model.parameters()) - set(pooler.parameters())
    return {name: weight for name, weight in model.named_parameters() if weight not in backbone}


def part_config(config: Any, part: Part) -> Any:
    """Return the config of a composite model's encoder or decoder, or else the model's own."""
    own = getattr(config, part, None)
    return (own if isinstance(own, PreTrainedConfig) else config).get_text_config()


def context_length(config: Any, part: Part) -> int | None:
    """The number of positions that a model has, or None if they are only relative."""
    for name in (f"max_{part}_position_embeddings", "max_position_embeddings", "max_seq_len"):
        if (length := getattr(part_config(config, part), name, None)) and length > 0:
            return length
    return None


def rescaling_length(config: Any) -> int | None:
    """The length beyond which LongRoPE gives every position of a text another encoding."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    return (
        rope.get("original_max_position_embeddings")
        if rope.get("rope_type") == "longrope"
        else None
    )
