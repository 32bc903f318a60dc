"""A workload in onetrunk, with the default of every setting that the workload leaves open."""

import time
from pathlib import Path
from typing import Any

from benchmarks.job import KL_COEF, LEARNING_RATE, Step, serve
from benchmarks.workloads import Workload
from onetrunk import Trainer


def config_of(workload: Workload, prompts: list[str], folder: Path) -> dict[str, Any]:
    # A refresh in every step: the mask policy runs all the same, so this is the most it can cost.
    mask = {"mask": {"refresh_every": 1}} if workload.method == "nlpo" else {}
    return {
        "model": {
            "name": workload.model,
            "top_layers": workload.top_layers,
            "lora": workload.lora_rank and {"rank": workload.lora_rank},
            "precision": workload.precision,
            "quantization": workload.quantization,
        },
        "data": {
            "train": prompts,
            "max_prompt_tokens": workload.prompt_tokens,
            "truncate": "end",
            "held_out": 0,
        },
        "method": {
            "name": workload.method,
            "rollouts": workload.rollouts,
            "batch_size": workload.batch_size,
            "update_epochs": workload.update_epochs,
            "critic": workload.critic,
            "kl": {"coef": KL_COEF},
            **mask,
        },
        "generation": {
            "max_new_tokens": workload.new_tokens,
            "min_new_tokens": 0 if workload.articles else workload.new_tokens,
        },
        "rewards": [{"metric": "repetition", "n": 1}],
        "optimizer": {"lr": LEARNING_RATE},
        "memory": {"limit": workload.limit},
        "run": {"dir": str(folder)},
    }


def run(workload: Workload, prompts: list[str], steps: int, folder: Path) -> list[Step]:
    trainer = Trainer(config_of(workload, prompts, folder))
    return [_step(trainer) for _ in range(steps)]


def _step(trainer: Trainer) -> Step:
    start = time.perf_counter()
    rollouts = trainer.generate()
    trainer.update(rollouts, trainer.score(rollouts))
    seconds = time.perf_counter() - start
    sequences = rollouts.sequences
    return Step(seconds, sum(map(len, sequences.prompts)), sum(map(len, sequences.responses)))


if __name__ == "__main__":
    serve(run)
