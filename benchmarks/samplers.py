"""Our sampler, vLLM, and vLLM with staleness: what each learns, and how much staleness hides.

Exits with 1 if they learn differently, or if less than 80% of the shorter phase is hidden.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from statistics import fmean, median
from typing import Any

import torch

from benchmarks import markdown
from onetrunk import Trainer, UsageError, recipes
from onetrunk.sampling.config import TOKEN_VARIABLE, SamplerConfig
from onetrunk.sampling.vllm.process import ServerProcess, find_python
from onetrunk.sampling.vllm.server import check_server

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SEEDS, _STEPS, _HELD_OUT = (0, 1), 10, 48
_TIMED_STEPS, _SLEEP_SECONDS, _LEAST_HIDDEN = 3, 10, 0.8


def speaks_to_the_reader(completions: list[Any]) -> list[float]:
    return [float("you" in chat[0]["content"].lower()) for chat in completions]


def sleeps(completions: list[Any]) -> list[float]:
    time.sleep(_SLEEP_SECONDS)
    return list(range(len(completions)))  # never tied, so that every update does the same work


def make_config(sampler: dict[str, Any], seed: int = 0) -> dict[str, Any]:
    def read_chats(name: str) -> list[Any]:
        lines = (recipes.path("sentiment").parent / "data" / name).read_text().splitlines()
        return [[{"role": "user", "content": json.loads(line)["prompt"]}] for line in lines]

    held_out = read_chats("review_openings_held_out.jsonl")[:_HELD_OUT]
    return {
        "model": {"name": MODEL, "lora": {"rank": 8}},
        "data": {
            "train": read_chats("review_openings.jsonl"),
            "eval": held_out,
            "system": "Reply.",
        },
        "method": {"name": "grpo", "rollouts": 16, "samples_per_prompt": 8, "kl": {"coef": 0}},
        "generation": {"max_new_tokens": 8},
        "sampler": sampler,
        "rewards": [speaks_to_the_reader],
        "optimizer": {"lr": 1e-3},
        "run": {"steps": _STEPS, "seed": seed},
    }


def learn(config: dict[str, Any]) -> tuple[float, float]:
    """Return the reward of the first step's rollouts, and the held-out reward at the end."""
    with closing(Trainer(config)) as trainer:
        first, *_ = [trainer.update()["reward"] for _ in range(trainer.steps)]
        return first, trainer.evaluate().metrics["eval/reward"]


def time_steps(sampler: dict[str, Any]) -> tuple[float, float]:
    """Return the seconds of a step, and those in it that were spent waiting for samples."""
    config = make_config(sampler) | {"rewards": [sleeps]}
    config["generation"] = {"max_new_tokens": 48, "min_new_tokens": 48}
    config["method"]["rollouts"] = config["method"]["samples_per_prompt"]
    steps = []
    with closing(Trainer(config)) as trainer:
        for _ in range(1 + _TIMED_STEPS):
            start = time.perf_counter()
            trainer.update()
            steps.append(
                (time.perf_counter() - start, trainer._training.clock.take()["seconds/sampling"])
            )
    whole, waiting = zip(*steps[1:], strict=True)
    return median(whole), median(waiting)


@contextmanager
def serving(python: str) -> Iterator[dict[str, Any]]:
    """Start one server for all the runs, and yield their `sampler` section."""
    flags = [f"--model={MODEL}", "--dtype=float32", "--enforce-eager", "--max-model-len=512"]
    flags += ["--enable-lora", "--max-lora-rank=8", f"--kv-cache-memory-bytes={2**29}"]
    flags += ["--logprobs-mode=processed_logprobs", "--generation-config=vllm"]
    variables = {"OMP_NUM_THREADS": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    with tempfile.TemporaryDirectory() as folder:
        interpreter = find_python(SamplerConfig(engine="vllm", python=python))
        server = ServerProcess(interpreter, flags, variables, Path(folder))
        os.environ[TOKEN_VARIABLE], section = server.token, {"engine": "vllm", "url": server.url}
        try:
            while not server.has_ended:
                with suppress(UsageError):
                    check_server(SamplerConfig(**section))
                    break
                time.sleep(1)
            else:
                sys.exit(f"vLLM did not start.{server.describe_failure()}")
            yield section
        finally:
            server.stop()


def compare_learning(served: dict[str, Any]) -> bool:
    print(markdown.header(["Sampler", "First step", "Held out, after"]))
    ends = []
    for name, sampler in {
        "Local": {},
        "vLLM": served,
        "Staleness 1": served | {"staleness": 1},
    }.items():
        firsts, lasts = zip(*(learn(make_config(sampler, seed)) for seed in _SEEDS), strict=True)
        ends.append(lasts)
        cells = (", ".join(f"{reward:.2f}" for reward in own) for own in (firsts, lasts))
        print(markdown.row([name, *cells]), flush=True)
    means, spread = list(map(fmean, ends)), max(max(own) - min(own) for own in ends)
    return max(means) - min(means) <= spread


def measure_overlap(served: dict[str, Any]) -> bool:
    (plain, sampling), (stale, _) = time_steps(served), time_steps(served | {"staleness": 1})
    hidden = (plain - stale) / min(sampling, plain - sampling)
    print(
        f"A step takes {plain:.1f} s, of which {sampling:.1f} s sample, and {stale:.1f} s with "
        f"staleness. That hides {hidden:.0%} of the shorter phase."
    )
    return hidden >= _LEAST_HIDDEN


def main() -> None:
    parts = {"learning": compare_learning, "overlap": measure_overlap}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.samplers", description=__doc__)
    parser.add_argument("python", help="the environment that has vLLM")
    parser.add_argument("--only", choices=parts)
    options = parser.parse_args()
    torch.set_num_threads(1)  # the server has the other
    with serving(options.python) as served:
        held = [run(served) for name, run in parts.items() if options.only in (None, name)]
    sys.exit(0 if all(held) else 1)


if __name__ == "__main__":
    main()
