"""Predictions for large models on GPUs, from configs that are built from their dimensions."""

import tempfile
from pathlib import Path

from transformers import AutoTokenizer, GPTJConfig, PreTrainedConfig, T5Config

from onetrunk.config.reading import load_config
from onetrunk.display.plan import show_plan
from onetrunk.training.start import plan_training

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

# Each with a small model that has its tokenizer, and the device's memory.
MODELS = {
    "flan-t5-xxl": (FLAN_T5_XXL, "google-t5/t5-small", "80GiB"),
    "GPT-J 6B": (GPT_J_6B, "distilbert/distilgpt2", "24GiB"),
}


def show(model: PreTrainedConfig, tokenizer: str, limit: str, folder: Path) -> None:
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(tokenizer).save_pretrained(folder)
    job = {
        "model": {"name": folder, "lora": {"rank": 16}, "precision": "bf16"},
        "data": {"train": ["the " * 600], "max_prompt_tokens": 500, "held_out": 0},
        "method": {"name": "ppo", "rollouts": 64, "batch_size": 16},
        "generation": {"max_new_tokens": 50},
        "rewards": [{"metric": "length"}],
        "memory": {"limit": limit},
    }
    show_plan(plan_training(load_config(job), "cuda", processes=1))


if __name__ == "__main__":
    for name, case in MODELS.items():
        print(f"\n{name}")
        with tempfile.TemporaryDirectory() as scratch:
            show(*case, Path(scratch))
