"""One PPO step of a tiny model, from sampling to saving. It runs in child processes."""

import math
import string
from contextlib import closing
from functools import cache
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders, models
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from onetrunk.cli.doctor.trials import ENGINES, PRECISIONS
from onetrunk.core.errors import TrainingError
from onetrunk.engine import ranks
from onetrunk.training.trainer import Trainer

_TOKENS = ["</s>", "<unk>", *string.ascii_lowercase]


def train(name: str, folder: Path) -> str:
    base, saved = folder / "base", folder / name
    config = _build_config(base)
    for section, keys in (PRECISIONS | ENGINES)[name].sections.items():
        config[section] = {**config.get(section, {}), **keys}
    trainer = Trainer(config)
    metrics = trainer.update()
    if not (math.isfinite(metrics["loss"]) and 0 < metrics["grad_norm"] < math.inf):
        raise TrainingError(f"The loss is {metrics['loss']}, its gradient {metrics['grad_norm']}.")
    trainer.save(saved)
    ranks.on_rank_zero(lambda: _require_change(base, saved))
    where = f" in {trainer.processes} processes" if trainer.processes > 1 else ""
    return f"trains on {trainer.device.type}{where}"


def train_with_vllm(python: str, folder: Path) -> str:
    """Take two steps, so that new weights reach the server and are checked."""
    sampler = {"engine": "vllm", "python": python}
    with closing(Trainer(_build_config(folder / "base") | {"sampler": sampler})) as trainer:
        gap = max(trainer.update()["sampler_gap"] for _ in range(2))
    return f"samples on {trainer.device.type}, within {gap:.1g} nats of the trainer"


def _build_config(base: Path) -> dict[str, Any]:
    ranks.on_rank_zero(lambda: _write_model(base))
    return {
        "model": {"name": str(base)},
        "data": {"train": ["a", "tiny", "model", "trains"]},
        "rewards": [_vowels],
        "method": {"name": "ppo", "rollouts": 4, "batch_size": 4, "update_epochs": 1},
        "generation": {"max_new_tokens": 4},
        "optimizer": {"lr": 1e-2},
        "run": {"steps": 1},
    }


def _vowels(completions: list[str]) -> list[float]:
    return [float(sum(letter in "aeiou" for letter in text)) for text in completions]


@cache
def _write_model(folder: Path) -> None:
    torch.manual_seed(0)
    # bitsandbytes works in blocks of 64, and keeps 32-bit state for fewer than 4096 numbers.
    sizes: dict[str, Any] = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
    config = LlamaConfig(
        vocab_size=len(_TOKENS), num_attention_heads=2, bos_token_id=0, eos_token_id=0, **sizes
    )
    LlamaForCausalLM(config).save_pretrained(folder)
    letters = Tokenizer(models.BPE({t: at for at, t in enumerate(_TOKENS)}, [], unk_token="<unk>"))
    letters.decoder = decoders.Fuse()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=letters, eos_token="</s>", unk_token="<unk>"
    )
    tokenizer.save_pretrained(folder)


def _require_change(base: Path, saved: Path) -> None:
    if (adapter := saved / "adapter_model.safetensors").exists():
        changes = [w for name, w in load_file(adapter).items() if "lora_B" in name]  # from zeros
    else:
        before, after = (load_file(folder / "model.safetensors") for folder in (base, saved))
        changes = [after[name] - weight for name, weight in before.items()]
    if not all(change.isfinite().all() for change in changes):
        raise TrainingError("The step left weights that are not finite.")
    if not any(change.any() for change in changes):
        raise TrainingError("The step changed no weight.")
