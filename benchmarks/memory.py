"""Predicted against measured peaks: `onetrunk plan`, then two steps of `onetrunk train`."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from benchmarks.onetrunk_side import config_of
from benchmarks.workloads import Workload

MOST_LOW, MOST_HIGH = 0.05, 0.15
GIB = 2**30
STEPS = 2  # so that optimizer state counts
_COMMAND = [sys.executable, "-m", "onetrunk"]

GPT, SMOL = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
T5_SMALL, T5_BASE = "google-t5/t5-small", "google-t5/t5-base"
_WAYS: dict[str, dict[str, Any]] = {
    "full": {},
    "top2": {"top_layers": 2},
    "lora": {"lora_rank": 16},
}


def case(model: str, way: str, tokens: int, rollouts: int, **more: Any) -> Workload:
    sizes: dict[str, Any] = {"prompt_tokens": tokens - 16, "new_tokens": 16, "update_epochs": 1}
    return Workload(rollouts, batch_size=rollouts, model=model, **sizes | _WAYS[way] | more)


_NLPO_BASE = case(
    T5_BASE, "full", 612, 64, prompt_tokens=512, new_tokens=100, method="nlpo", limit="7GiB"
)
_NLPO_LORA = replace(_NLPO_BASE, lora_rank=16, limit="3GiB")
CASES = {
    "gpt-full-64": case(GPT, "full", 64, 16),
    "gpt-top2-512": case(GPT, "top2", 512, 4),
    "gpt-lora-1024": case(GPT, "lora", 1024, 2),
    "gpt-full-1024-tight": case(GPT, "full", 1024, 2, limit="2.6GiB"),
    "smol-full-256": case(SMOL, "full", 256, 4),
    "smol-top2-2048": case(SMOL, "top2", 2048, 2),
    "smol-lora-2048": case(SMOL, "lora", 2048, 1),
    "smol-lora-2048-tight": case(SMOL, "lora", 2048, 1, limit="2GiB"),
    "t5small-full-512": case(T5_SMALL, "full", 512, 4),
    "t5small-top2-64": case(T5_SMALL, "top2", 64, 32),
    "t5small-lora-2048": case(T5_SMALL, "lora", 2048, 1),
    "t5small-full-2048-tight": case(T5_SMALL, "full", 2048, 1, limit="3.2GiB"),
    "t5base-full-128": case(T5_BASE, "full", 128, 4),
    "t5base-top2-512": case(T5_BASE, "top2", 512, 4),
    "t5base-lora-512": case(T5_BASE, "lora", 512, 2),
    "t5base-lora-64-bf16": case(T5_BASE, "lora", 64, 2, precision="bf16"),
    "smol-lora-64-nf4": case(SMOL, "lora", 64, 2, quantization="nf4"),
    "gpt-full-512-grpo": case(GPT, "full", 512, 16, method="grpo", samples_per_prompt=8),
    "smol-lora-1024-grpo": case(SMOL, "lora", 1024, 8, method="grpo", samples_per_prompt=8),
    "t5small-full-512-grpo": case(T5_SMALL, "full", 512, 16, method="grpo", samples_per_prompt=8),
    "gpt-full-64-trpo": case(GPT, "full", 64, 2, method="trpo"),
    "gpt-lora-256-trpo": case(GPT, "lora", 256, 2, method="trpo"),
    "gpt-lora-512-dpo": case(GPT, "lora", 512, 4, method="dpo"),
    "gpt-top2-128-ilql": case(GPT, "top2", 128, 8, method="ilql"),
}
SLOW_CASES = {
    "nlpo-base": _NLPO_BASE,
    "nlpo-base-8": replace(_NLPO_BASE, rollouts=8, batch_size=8),
    "nlpo-base-lora": _NLPO_LORA,
    "nlpo-base-lora-8": replace(_NLPO_LORA, rollouts=8, batch_size=8),
}


def job_file(workload: Workload, folder: Path) -> Path:
    """A config that trains into `run/` beside it."""
    config = config_of(workload, workload.prompts(None), folder / "run")
    config["run"]["steps"] = STEPS
    (file := folder / "job.yaml").write_text(yaml.safe_dump(config))
    return file


def planned(file: Path) -> dict[str, Any]:
    plan = subprocess.run([*_COMMAND, "plan", file, "--json"], stdout=subprocess.PIPE, check=True)
    return json.loads(plan.stdout)


def training_peak(file: Path) -> int:
    """The peak resident size of the whole command, loading and saving included."""
    # A small process starts the run, since a child's peak begins at the size of its parent.
    starter = (
        "import resource, subprocess, sys;"
        "subprocess.run(sys.argv[1:], stdout=sys.stderr, check=True);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    started = [sys.executable, "-c", starter, *_COMMAND, "train", str(file)]
    kibibytes = subprocess.run(started, stdout=subprocess.PIPE, check=True).stdout
    return 1024 * int(kibibytes)


def main() -> None:
    known = CASES | SLOW_CASES
    parser = argparse.ArgumentParser(prog="python -m benchmarks.memory", description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"of {', '.join(known)} (default: no nlpo-base)")
    names = parser.parse_args().cases or list(CASES)
    if unknown := set(names) - set(known):
        parser.error(f"there is no case {min(unknown)!r}")
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # the figure that is read is the process's
    print("| Case | Rollouts | Limit | Checkpointing | Planned | Measured | Error |")
    print("|---|---|---|---|---|---|---|")
    all_met = True
    for name in names:
        workload = known[name]
        with tempfile.TemporaryDirectory() as folder:
            file = job_file(workload, Path(folder))
            plan, peak = planned(file), training_peak(file)
        error = plan["peak_bytes"] / peak - 1
        all_met &= -MOST_LOW <= error <= MOST_HIGH and peak <= plan["limit_bytes"]
        cells = [
            f"`{name}`",
            str(workload.rollouts),
            f"{plan['limit_bytes'] / GIB:.2f}" if workload.limit != "auto" else "",
            "on" * plan["settings"]["checkpointing"],
            *(f"{size / GIB:.2f}" for size in (plan["peak_bytes"], peak)),
            f"{error:+.1%}",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)
    sys.exit(0 if all_met else 1)


if __name__ == "__main__":
    main()
