"""Predictions for large models on GPUs, from configs that are built from their dimensions."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, GPTJConfig, PreTrainedConfig, T5Config

from onetrunk.config.load import load_config
from onetrunk.monitoring.terminal import show_plan
from onetrunk.training.setup import plan_training

FLAN_T5_XXL = T5Config(
    vocab_size=32128,
    d_model=4096,
    d_kv=64,
    d_ff=10240,
    num_layers=24,
    num_heads=64,
    feed_forward_proj="gated-gelu",
    tie_word_embeddings=False,
    decoder_start_token_id=0,
)
GPT_J_6B = GPTJConfig(vocab_size=50400, n_embd=4096, n_layer=28, n_head=16, rotary_dim=64)

_GPT2_TOKENIZER = "distilbert/distilgpt2"
_LORA = {"lora": {"rank": 16}}


def _saved(model: PreTrainedConfig, tokenizer: str, folder: Path) -> str:
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(tokenizer).save_pretrained(folder)
    return str(folder)


def jobs(folder: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    t5 = _saved(FLAN_T5_XXL, "google-t5/t5-small", folder / "t5")
    gpt = _saved(GPT_J_6B, _GPT2_TOKENIZER, folder / "gpt")
    judge = GPTJConfig(**GPT_J_6B.to_diff_dict(), num_labels=1)
    rewards = [{"model": _saved(judge, _GPT2_TOKENIZER, folder / "judge")}]
    yield "flan-t5-xxl", _job({"name": t5, **_LORA}, "80GiB")
    yield "GPT-J 6B", _job({"name": gpt, **_LORA}, "24GiB")
    for processes, limit in ((8, "24GiB"), (4, "40GiB")):
        job = _job({"name": gpt, "top_layers": 8}, limit)
        job |= {"rewards": rewards, "distributed": {"processes": processes}}
        yield f"GPT-J 6B and a 6B reward model on {processes} x {limit}", job


def _job(model: dict[str, Any], limit: str) -> dict[str, Any]:
    return {
        "model": model | {"precision": "bf16"},
        "data": {"train": ["the " * 499], "max_prompt_tokens": 500, "held_out": 0},
        "method": {"name": "ppo", "rollouts": 64, "batch_size": 16},
        "generation": {"max_new_tokens": 50},
        "rewards": [{"metric": "length"}],
        "memory": {"limit": limit},
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for name, job in jobs(Path(scratch)):
            print(f"\n{name}")
            show_plan(plan_training(load_config(job), "cuda"))
