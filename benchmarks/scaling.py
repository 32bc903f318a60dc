"""Ten times the rollouts in a step. Exits with 1 if that takes over eleven times as long."""

import argparse
import sys
from dataclasses import replace
from pathlib import Path

from benchmarks import markdown
from benchmarks.job import STEPS, launch
from benchmarks.workloads import WORKLOADS, Workload

FACTOR, MOST_TIME_RATIO = 10, 11

# Small enough for four steps at ten times the size in a few minutes. The batch size stays as
# rollouts grow, so the optimizer's steps are no fixed cost that would flatter the ratio.
_DEFAULT = Workload(rollouts=16, prompt_tokens=16, new_tokens=32, batch_size=8, update_epochs=1)


def scales(workload: Workload) -> bool:
    print(markdown.header(["Rollouts", "s/step", "GiB", "Time ratio"]), flush=True)
    times = []
    for rollouts in (workload.rollouts, FACTOR * workload.rollouts):
        sized = replace(workload, rollouts=rollouts)
        result = launch(Path(sys.executable), "onetrunk_side", sized, sized.prompts(None), STEPS)
        times.append(result.seconds)
        cells = [str(rollouts), f"{result.seconds:.1f}", f"{result.peak_bytes / 2**30:.2f}"]
        print(markdown.row([*cells, f"{times[-1] / times[0]:.2f}x"]), flush=True)
    is_met = times[1] / times[0] <= MOST_TIME_RATIO
    print(f"\nThe target of at most {MOST_TIME_RATIO}x is {'met' if is_met else 'missed'}.")
    return is_met


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scaling", description=__doc__)
    parser.add_argument(
        "workload",
        nargs="?",
        choices=[name for name, workload in WORKLOADS.items() if workload.articles is None],
        help="takes 44 times its step (default: 16 rollouts of 16 + 32 tokens, and one epoch)",
    )
    name = parser.parse_args().workload
    sys.exit(0 if scales(WORKLOADS[name] if name else _DEFAULT) else 1)


if __name__ == "__main__":
    main()
