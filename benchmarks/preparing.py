"""Time and memory for all that a run does with its prompts before any weights load."""

import argparse
import csv
import json
import logging
import os
import random
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import accumulate
from multiprocessing import get_context
from pathlib import Path

MODEL = "distilbert/distilgpt2"
SIZES = (100_000, 1_000_000)
MOST_TIME_RATIO = 12
MOST_EXTRA_BYTES = 2**30


def generated_rows(count: int) -> Iterator[dict[str, str]]:
    """Distinct prompts of 50 to 100 tokens. Words are as frequent as Zipf's law has them."""
    from transformers import AutoTokenizer

    vocabulary = AutoTokenizer.from_pretrained(MODEL).get_vocab()
    tokens = sorted(vocabulary, key=vocabulary.get)  # the frequent ones were merged first
    words = [t[1:] for t in tokens if t.startswith("Ġ") and t[1:].isascii() and t[1:].isalpha()]
    weights = list(accumulate(1 / (rank + 10) for rank in range(len(words))))
    draw = random.Random(0)
    for number in range(count):
        chosen = draw.choices(words, cum_weights=weights, k=draw.randint(40, 82))
        for at in range(7, len(chosen) - 1, 8):
            chosen[at] += draw.choice((",", ".", "ish"))
        yield {"prompt": f"Question {number}: {' '.join(chosen)}?", "answer": draw.choice(words)}


def write_rows(file: Path, count: int) -> None:
    with file.open("w", encoding="utf-8", newline="") as text:
        if file.suffix == ".jsonl":
            text.writelines(f"{json.dumps(row)}\n" for row in generated_rows(count))
            return
        table = csv.DictWriter(text, ["prompt", "answer"])
        table.writeheader()
        table.writerows(generated_rows(count))


def _prepare(rows: str | list[str]) -> None:
    import torch

    from onetrunk.config.load import load_config
    from onetrunk.data.order import prompts_for_step
    from onetrunk.training.run_folder.experiment import RowDigest
    from onetrunk.training.setup import build_training

    sections = {"model": MODEL, "method": {"name": "ppo"}, "rewards": [{"metric": "length"}]}
    config = load_config(sections | {"data": {"train": rows}})
    data = build_training(config, torch.device("cpu")).data
    for split in data.values():
        RowDigest(split)
    train = data["data.train"]
    list(train.select(prompts_for_step(len(train), config.method.rollouts, seed=0, step=1)))


def _status(field: str) -> int:
    return 1024 * int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0])


def _measured(file: Path) -> tuple[float, int]:
    logging.disable(logging.WARNING)
    _prepare([f"Prompt {number}" for number in range(100)])  # imports would flatter the ratio
    before, start = _status("VmRSS"), time.perf_counter()
    _prepare(str(file))
    return time.perf_counter() - start, _status("VmHWM") - before


def measure(file: Path) -> tuple[float, int]:
    """Seconds and extra peak bytes, in a fresh process."""
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(_measured, file).result()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.preparing", description=__doc__)
    parser.add_argument("--format", choices=["jsonl", "csv"], help="only this one")
    only = parser.parse_args().format
    print("| File | Prompts | Seconds | Ratio | Extra GiB | Seconds with cached ids |")
    print("|---|---|---|---|---|---|")
    all_met = True
    for suffix in [only] if only else ["jsonl", "csv"]:
        times = []
        for size in SIZES:
            with tempfile.TemporaryDirectory() as folder:
                os.environ["ONETRUNK_CACHE"] = folder
                file = Path(folder, f"prompts.{suffix}")
                write_rows(file, size)
                (seconds, extra), (again, extra_again) = measure(file), measure(file)
            times.append(seconds)
            ratio, extra = seconds / times[0], max(extra, extra_again)
            all_met &= ratio <= MOST_TIME_RATIO and extra < MOST_EXTRA_BYTES
            figures = f"{seconds:.1f} | {ratio:.1f} | {extra / 2**30:.2f} | {again:.1f}"
            print(f"| `.{suffix}` | {size:,} | {figures} |", flush=True)
    sys.exit(0 if all_met else 1)


if __name__ == "__main__":
    main()
