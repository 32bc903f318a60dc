"""A workload in onetrunk, with the default of every setting that the workload leaves open."""

import time
from pathlib import Path
from typing import Any

from benchmarks.job import LEARNING_RATE, Step, serve
from benchmarks.workloads import Workload
from onetrunk import Trainer


def config_of(workload: Workload, prompts: list[str], folder: Path) -> dict[str, Any]:
    config = {
        "model": {
            "name": workload.model,
            "top_layers": workload.top_layers,
            "lora": workload.lora_rank and {"rank": workload.lora_rank},
            "precision": workload.precision,
            "quantization": workload.quantization,
        },
        "data": {
            "train": prompts,
            **({} if workload.request else {"chat": False}),  # the peers get the same plain text
            "max_prompt_tokens": workload.prompt_tokens,
            "truncate": "end",
            "held_out": 0,
        },
        "method": {"name": workload.method, "batch_size": workload.batch_size},
        "optimizer": {"lr": LEARNING_RATE, "schedule": "constant"},
        "memory": {"limit": workload.limit},
        "run": {"dir": str(folder)},
    }
    if workload.method != "ilql":
        config["method"]["kl"] = {"coef": workload.kl_coef}
    if workload.has_pairs:
        return config
    keys = ["rollouts", "samples_per_prompt", "update_epochs"]
    keys += ["critic"] * (workload.method not in ("grpo", "trpo"))
    config["method"] |= {key: getattr(workload, key) for key in keys}
    if workload.method == "trpo":
        config["method"]["cg_steps"] = 2  # more take no more memory
    if workload.method == "nlpo":
        # The mask policy runs all the same, so this is the most that a refresh can cost.
        config["method"]["mask"] = {"refresh_every": 1}
    least = 0 if workload.articles else workload.new_tokens
    return config | {
        "generation": {"max_new_tokens": workload.new_tokens, "min_new_tokens": least},
        "rewards": [
            workload.make_reward(prompts) if workload.request else {"metric": "repetition", "n": 1}
        ],
    }


def run(workload: Workload, prompts: list[str], steps: int, folder: Path) -> list[Step]:
    trainer = Trainer(config_of(workload, prompts, folder))
    return [(_epoch if workload.has_pairs else _step)(trainer) for _ in range(steps)]


def _epoch(trainer: Trainer) -> Step:
    pairs = trainer._training._examples
    start = time.perf_counter()
    for _ in range(len(pairs) // trainer.config.method.batch_size):
        trainer.update()
    seconds = time.perf_counter() - start
    responses = sum(len(text.response) for pair in pairs for text in pair)
    return Step(seconds, sum(len(chosen.prompt) for chosen, _ in pairs), responses)


def _step(trainer: Trainer) -> Step:
    start = time.perf_counter()
    rollouts = trainer.generate()
    sampling = time.perf_counter() - start
    trainer.update(rollouts, trainer.score(rollouts))
    seconds = time.perf_counter() - start
    sequences = rollouts.sequences
    prompts = sequences.prompts[:: trainer.config.method.samples_per_prompt]
    return Step(seconds, sum(map(len, prompts)), sum(map(len, sequences.responses)), sampling)


if __name__ == "__main__":
    serve(run)
