"""Runs workloads one after another, each side in a fresh process, and prints a Markdown table.

Exits with 1 unless every target of these workloads is measured and met.
"""

import argparse
import os
import sys
import time
from dataclasses import replace
from functools import cache
from pathlib import Path

from benchmarks import record, table
from benchmarks.job import STEPS, Result, launch
from benchmarks.limit import machine, matrix_product_rate, step_flop
from benchmarks.record import Row
from benchmarks.targets import TARGETS, all_met
from benchmarks.workloads import WORKLOADS, Workload

_LEAN_STEPS = 2  # only its memory is read, and optimizer state is there by the second


def main() -> None:
    options = _options()
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

    @cache
    def peer_run(workload: Workload, steps: int) -> Result | None:
        is_ppo = workload.method == "ppo"
        python = options.trl_ppo_python if is_ppo else options.trl_python
        if python is None:
            return None
        side = "trl_ppo_side" if is_ppo else "trl_side"
        return launch(python.absolute(), side, workload, workload.prompts(options.data), steps)

    options.out.parent.mkdir(parents=True, exist_ok=True)
    print(f"Results go to {options.out}.\n\n{table.HEADER}", flush=True)
    rows: dict[str, Row] = {}
    for name in options.workloads:
        workload = WORKLOADS[name]
        rows[name] = row = _our_side(workload, options.data, options.steps)
        record.save(rows, options.out)
        if workload.peer:
            peer = WORKLOADS[workload.peer]
            row.theirs = peer_run(peer, options.steps)
            record.save(rows, options.out)
            if "lean_memory" in TARGETS.get(name, {}):
                row.leanest = peer_run(replace(peer, lean=True), _LEAN_STEPS)
                record.save(rows, options.out)
        if workload.against_vllm and options.vllm_python:
            prompts, python = workload.prompts(options.data), options.vllm_python.absolute()
            row.vllm = launch(python, "vllm_side", workload, prompts, options.steps)
            record.save(rows, options.out)
        print(table.line(name, row), flush=True)
    print(f"\n{table.summary(rows)}")
    sys.exit(0 if all_met(rows) else 1)


def _our_side(workload: Workload, data: Path | None, steps: int) -> Row:
    before = matrix_product_rate()
    ours = launch(Path(sys.executable), "onetrunk_side", workload, workload.prompts(data), steps)
    rates = [before, matrix_product_rate()]
    return Row(workload, machine(), ours, [step_flop(workload, step) for step in ours.timed], rates)


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"of {', '.join(WORKLOADS)} (default: all)")
    parser.add_argument("--trl-python", type=Path, help="an interpreter that has TRL")
    parser.add_argument("--trl-ppo-python", type=Path, help="one that has TRL's last PPO")
    parser.add_argument("--vllm-python", type=Path, help="one that has vLLM")
    parser.add_argument("--data", type=Path, help="the folder that holds DeFacto and GSM8K")
    parser.add_argument("--steps", type=int, default=STEPS, help="the last three are timed")
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("runs", time.strftime("bench-%Y%m%d-%H%M%S.json")),
        help="a new file for `python -m benchmarks.show` (default: runs/bench-TIME.json)",
    )
    options = parser.parse_args()
    if options.steps < 2:
        parser.error("--steps should be at least 2, so that optimizer state counts")
    if options.out.exists():
        parser.error(f"{options.out} exists, and its results would be lost")
    for name in options.workloads:
        if name not in WORKLOADS:
            parser.error(f"there is no workload {name!r}")
    chosen = []
    for name in dict.fromkeys(options.workloads or WORKLOADS):
        articles = WORKLOADS[name].articles
        if articles is None or (options.data and (options.data / articles).is_file()):
            chosen.append(name)
        elif options.workloads or options.data:
            parser.error(f"{name} needs --data, a folder that holds {articles}")
        else:
            print(f"Leaving out {name}, which needs --data.")
    options.workloads = chosen
    return options


if __name__ == "__main__":
    main()
