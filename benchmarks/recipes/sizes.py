"""The size at which each recipe is run, and the figures by which it is judged."""

from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Trial:
    figures: list[str]
    """Held-out figures. The first decides, and the others help to read it."""
    overrides: dict[str, object] = field(default_factory=dict)
    data_set: str | None = None
    """The folder, among the data sets, that replaces the recipe's data."""
    earlier_stages: tuple[str, ...] = ()

    def flags(self, data: Path | None) -> list[str]:
        source = {"data.train": data / self.data_set} if data and self.data_set else {}
        return [f"--{key}={value}" for key, value in (source | self.overrides).items()]


_ROOMS = "onetrunk.recipes.rooms"
_PROBLEMS = "benchmarks.recipes.word_problems"

TRIALS = {
    "randomwalks": Trial(["reward/optimality"]),
    "randomwalks-ilql": Trial(["reward/optimality"]),
    "sentiment": Trial(["reward/positive"]),
    "password": Trial(["reward"]),
    "rooms-sft": Trial(
        ["loss"],
        # The recipe holds nothing out, so these are chats about other guests.
        {
            "data.eval": f"{{function: {_ROOMS}:demonstrations, args: {{guests: validation}}}}",
            "data.held_out": "auto",
        },
    ),
    "rooms-grpo": Trial(["reward"], earlier_stages=("rooms-sft",)),
    "tldr-sft": Trial(
        ["rougeL", "loss"],
        {
            "model.name": "distilbert/distilgpt2",
            "model.top_layers": 2,
            "data.max_prompt_tokens": 64,
            "data.max_completion_tokens": 40,
            "generation.max_new_tokens": 40,
            "evaluation.max_rows": 128,
            "optimizer.lr": 5e-4,
            "run.steps": 16,
        },
        data_set="defacto_summaries",
    ),
    "tldr-reward": Trial(
        ["accuracy", "accuracy over length"],
        {
            "model.top_layers": 2,
            "data.max_prompt_tokens": 32,
            "data.max_completion_tokens": 40,
            "method.zero_point_pairs": 64,
            "optimizer.lr": 3e-4,
        },
        data_set="defacto_preferences",
        earlier_stages=("tldr-sft",),
    ),
    "tldr-ppo": Trial(
        ["reward/preference", "rougeL", "kl"],
        {
            "model.top_layers": 2,
            "data.max_prompt_tokens": 64,
            "generation.max_new_tokens": 40,
            "method.rollouts": 32,
            "evaluation.max_rows": 96,
            "optimizer.lr": 1e-4,
            "run.steps": 10,
        },
        data_set="defacto_summaries",
        earlier_stages=("tldr-sft", "tldr-reward"),
    ),
    "cnndm-rouge": Trial(
        ["rouge1", "rouge2"],
        {
            "model.name": "google-t5/t5-small",
            "model.top_layers": 6,
            "data.max_prompt_tokens": 128,
            "generation.max_new_tokens": 40,
            "method.rollouts": 32,
            "evaluation.max_rows": 200,
            "optimizer.lr": 2e-4,
            "run.steps": 16,
        },
        data_set="scitldr",
    ),
    "translate-chrf": Trial(
        ["reward/chrf", "bleu", "ter"],
        {
            "model.name": "google/flan-t5-small",
            "model.top_layers": 8,
            "generation.max_new_tokens": 64,
            "optimizer.lr": 2e-4,
            "run.steps": 24,
        },
        data_set="ntrex_en_de",
    ),
    "gsm8k-grpo": Trial(
        ["reward/numeric_match", "anywhere"],
        {
            "model.name": "HuggingFaceTB/SmolLM2-135M-Instruct",
            "model.top_layers": 10,
            "data.train": f"{{function: {_PROBLEMS}:problems}}",
            "data.eval": f"{{function: {_PROBLEMS}:problems}}",
            "generation.max_new_tokens": 16,
            "method.rollouts": 64,
            "method.batch_size": 16,
            "evaluation.metrics": f"[{_PROBLEMS}:anywhere]",
            "optimizer.lr": 5e-5,
            "run.steps": 10,
        },
    ),
}
