"""Runs workloads one after another, each side in a fresh process, and prints a Markdown table."""

import argparse
import os
import sys
from functools import cache
from pathlib import Path

from benchmarks.job import Result, launch
from benchmarks.limit import matrix_product_rate, step_flop
from benchmarks.workloads import WORKLOADS

_COLUMNS = [
    "Workload",
    "s/step",
    "GiB",
    "Share of peak",
    "TRL s/step",
    "TRL GiB",
    "Speed",
    "Memory",
]


def main() -> None:
    options = _options()
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

    def run(python: Path, side: str, name: str) -> Result:
        workload = WORKLOADS[name]
        return launch(python, side, workload, workload.prompts(options.data), options.steps)

    @cache
    def peer_run(name: str) -> Result | None:
        is_ppo = WORKLOADS[name].method == "ppo"
        python = options.trl_ppo_python if is_ppo else options.trl_python
        return python and run(python.absolute(), "trl_ppo_side" if is_ppo else "trl_side", name)

    rate = matrix_product_rate()
    print(f"Matrix products: {rate / 1e9:.0f} GFLOP/s. Steps a run: {options.steps}.\n")
    _row(_COLUMNS)
    _row(["---"] * len(_COLUMNS))
    for name in options.workloads:
        workload = WORKLOADS[name]
        ours = run(Path(sys.executable), "onetrunk_side", name)
        share = step_flop(workload, ours.typical) / ours.typical.seconds / rate
        comparison = [""] * 4
        if workload.peer and (theirs := peer_run(workload.peer)):
            comparison = [
                *_figures(theirs),
                f"{theirs.typical.seconds / ours.typical.seconds:.2f}x",
                f"{ours.peak_bytes / theirs.peak_bytes:.0%}",
            ]
        _row([f"`{name}`", *_figures(ours), f"{share:.0%}", *comparison])


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"of {', '.join(WORKLOADS)} (default: all)")
    parser.add_argument("--trl-python", type=Path, help="an interpreter that has TRL")
    parser.add_argument("--trl-ppo-python", type=Path, help="one that has TRL's last PPO")
    parser.add_argument("--data", type=Path, help="the folder that holds the DeFacto sets")
    parser.add_argument("--steps", type=int, default=2, help="the first is not timed")
    options = parser.parse_args()
    if options.steps < 2:
        parser.error("--steps should be at least 2, so that optimizer state counts")
    for name in options.workloads:
        if name not in WORKLOADS:
            parser.error(f"there is no workload {name!r}")
    chosen = []
    for name in options.workloads or WORKLOADS:
        articles = WORKLOADS[name].articles
        if articles is None or (options.data and (options.data / articles).is_file()):
            chosen.append(name)
        elif options.workloads or options.data:
            parser.error(f"{name} needs --data, a folder that holds {articles}")
        else:
            print(f"Leaving out {name}, which needs --data.")
    options.workloads = chosen
    return options


def _figures(result: Result) -> list[str]:
    return [f"{result.typical.seconds:.1f}", f"{result.peak_bytes / 2**30:.2f}"]


def _row(cells: list[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


main()
