"""Reward against KL on the sentiment recipe, for PPO and NLPO and for both kinds of critic."""

import argparse
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from statistics import fmean

VARIANTS = {
    "ppo": [],
    "nlpo": ["--method.name", "nlpo"],
    "ppo-separate": ["--method.critic", "separate"],
}
SEEDS = (0, 1, 2)
EVAL_EVERY = 7


def trained(out: Path, variant: str, seed: int) -> list[dict[str, float]]:
    """The lines of a run's metrics. A run that is already complete is only read."""
    folder = out / f"{variant}-{seed}"
    if not (folder / "model").is_dir():
        flags = [f"--run.dir={folder}", f"--run.seed={seed}", f"--run.eval_every={EVAL_EVERY}"]
        command = [sys.executable, "-m", "onetrunk", "train", "sentiment", *flags]
        # One thread a run, so that the figures do not depend on the number of cores.
        environment = os.environ | {"OMP_NUM_THREADS": "1"}
        subprocess.run(command + VARIANTS[variant], env=environment, stdout=sys.stderr, check=True)
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def figure(lines: list[dict[str, float]], prefix: str = "eval/") -> str:
    reward, kl = (fmean(line[prefix + name] for line in lines) for name in ("reward", "kl"))
    return f"{reward:.3f} at {kl:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tradeoff", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/tradeoff"))
    out = parser.parse_args().out
    jobs = [(variant, seed) for seed, variant in product(SEEDS, VARIANTS)]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        runs = dict(zip(jobs, pool.map(lambda job: trained(out, *job), jobs), strict=True))

    steps = [line["step"] for line in runs[jobs[0]] if "eval/reward" in line]
    columns = ["Variant", *(f"Step {step}" for step in steps), "Each seed", "Last rollouts"]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for variant in VARIANTS:
        own = [runs[variant, seed] for seed in SEEDS]
        cells = [figure([run[step - 1] for run in own]) for step in steps]
        cells.append(", ".join(figure(run[-1:]) for run in own))
        cells.append(figure([line for run in own for line in run[-EVAL_EVERY:]], prefix=""))
        print(f"| `{variant}` | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
