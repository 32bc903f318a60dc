"""Whether memory stays flat over a long run of a tiny model, with evaluations and checkpoints."""

import gc
import sys
from contextlib import redirect_stdout
from io import StringIO
from itertools import count
from tempfile import TemporaryDirectory

import psutil

import onetrunk
from onetrunk import recipes
from onetrunk.engine.memory.allocator import trim

_STEPS, _EVERY, _ROLLOUTS = 500, 100, 4
_MOST_GROWTH = 8 * 2**20  # bytes, from the first reading to the last


def main() -> None:
    steps, readings = count(1), {}

    def vowels(completions: list[str]) -> list[int]:
        if len(completions) == _ROLLOUTS and (step := next(steps)) % _EVERY == 0:
            gc.collect()
            trim()
            readings[step] = psutil.Process().memory_info().rss, len(gc.get_objects())
        return [sum(map(text.count, "aeiou")) for text in completions]

    sizes = {"n_layer": 2, "n_embd": 16, "n_head": 2}
    with TemporaryDirectory() as folder, redirect_stdout(StringIO()):
        onetrunk.train(
            {
                "model": {
                    "name": "distilbert/distilgpt2",
                    "random_init": True,
                    "load_kwargs": sizes,
                },
                "data": {"train": recipes.path("sentiment").parent / "data/review_openings.jsonl"},
                "method": {"name": "nlpo", "rollouts": _ROLLOUTS, "update_epochs": 1},
                "generation": {"max_new_tokens": 6},
                "rewards": [vowels],
                "run": {"dir": folder, "steps": _STEPS, "eval_every": 25, "save_every": 10},
            }
        )
    for step, (size, objects) in readings.items():
        print(f"Step {step}: {size / 2**20:.1f} MiB, {objects:,} Python objects")
    sys.exit(readings[_STEPS][0] - readings[_EVERY][0] > _MOST_GROWTH)


main()
