"""Prompts of 2,048 tokens under one memory limit: whatever the plan accepts must train within it.

Exits with 1 if such a job fails or exceeds the limit, or if the plan accepts none.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import markdown, memory
from benchmarks.memory import GIB, SMOL, STEPS, T5_BASE, T5_SMALL
from benchmarks.workloads import Workload

PROMPT_TOKENS, LIMIT = 2048, "3GiB"


def _case(model: str, way: str, rollouts: int, **more: Any) -> Workload:
    return memory.case(model, way, PROMPT_TOKENS + 16, rollouts, **more)


CASES = {
    "smol-full": _case(SMOL, "full", 1),
    "smol-top2": _case(SMOL, "top2", 2),
    "smol-lora": _case(SMOL, "lora", 1),
    "smol-lora-grpo": _case(SMOL, "lora", 4, method="grpo", samples_per_prompt=4),
    "smol-top2-dpo": _case(SMOL, "top2", 1, method="dpo"),
    "t5small-full": _case(T5_SMALL, "full", 2),
    "t5small-lora-nlpo": _case(T5_SMALL, "lora", 2, method="nlpo"),
    "t5base-full": _case(T5_BASE, "full", 2),
}


class Outcome(NamedTuple):
    plan: dict[str, Any]
    peak_bytes: int | None = None  # of a run that ended well
    steps: int = 0

    @property
    def word(self) -> str:
        if not self.plan["fits"]:
            return "refused"
        if self.peak_bytes is None or self.steps < STEPS:
            return "**failed**"
        return "trained" if self.peak_bytes <= self.plan["limit_bytes"] else "**over the limit**"


def holds(outcomes: list[Outcome]) -> bool:
    return {outcome.word for outcome in outcomes} - {"refused"} == {"trained"}


def attempt(workload: Workload, folder: Path) -> Outcome:
    file = memory.job_file(workload, folder)
    plan = memory.planned(file)
    if not plan["fits"]:
        return Outcome(plan)
    try:
        peak = memory.training_peak(file)
    except subprocess.CalledProcessError:  # it has printed its error, and other cases may yet pass
        return Outcome(plan)
    logged = map(json.loads, (folder / "run" / "metrics.jsonl").read_text().splitlines())
    return Outcome(plan, peak, sum(step.get("skipped_updates") == 0 for step in logged))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.long_prompts", description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"of {', '.join(CASES)} (default: all)")
    parser.add_argument("--limit", default=LIMIT, help=f"memory.limit (default: {LIMIT})")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"there is no case {min(unknown)!r}")
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # the figure that is read is the process's
    print(f"Prompts of {PROMPT_TOKENS:,} tokens, with memory.limit {options.limit}.\n")
    columns = ["Case", "Rollouts", "Checkpointing", "Planned GiB", "Measured GiB", "Outcome"]
    print(markdown.header(columns), flush=True)
    outcomes = []
    for name in options.cases or CASES:
        workload = replace(CASES[name], limit=options.limit)
        with tempfile.TemporaryDirectory() as folder:
            outcomes.append(outcome := attempt(workload, Path(folder)))
        cells = [
            f"`{name}`",
            str(workload.rollouts),
            "on" * outcome.plan["settings"]["checkpointing"],
            f"{outcome.plan['peak_bytes'] / GIB:.2f}",
            f"{outcome.peak_bytes / GIB:.2f}" if outcome.peak_bytes else "",
            outcome.word,
        ]
        print(markdown.row(cells), flush=True)
    if not any(outcome.plan["fits"] for outcome in outcomes):
        print("\nThe plan accepted nothing, so nothing was shown to train.")
    sys.exit(0 if holds(outcomes) else 1)


if __name__ == "__main__":
    main()
