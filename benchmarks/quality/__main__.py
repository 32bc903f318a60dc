"""Trains and evaluates through the command line, and sets each figure beside its target."""

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

CONFIGS = Path(__file__).parent.absolute()
UNTUNED = "google-t5/t5-small"


class Result(NamedTuple):
    name: str
    measured: str
    target: str = ""
    is_met: bool = True


@dataclass(frozen=True)
class Bench:
    data: Path
    folder: Path
    seed: int

    def train(self, config: str, data: str, *flags: str) -> str:
        run = f"runs/{config}"
        flags = ("--data.train", str(self.data / data), "--run.seed", str(self.seed), *flags)
        self._onetrunk("train", str(CONFIGS / f"{config}.yaml"), *flags, "--run.dir", run)
        return run

    def compare(self, data: str, *arguments: str) -> list[dict[str, Any]]:
        file = str(self.data / data / "validation.jsonl")
        report = self._onetrunk("eval", *arguments, "--data", file, "--json", capture=True)
        return json.loads(report)["models"]

    def lines(self, path: str) -> list[dict[str, Any]]:
        with (self.folder / path).open(encoding="utf-8") as file:
            return [json.loads(line) for line in file]

    def _onetrunk(self, *arguments: str, capture: bool = False) -> str:
        command = [sys.executable, "-m", "onetrunk", *arguments]
        output = subprocess.PIPE if capture else sys.stderr
        return subprocess.run(command, cwd=self.folder, stdout=output, text=True, check=True).stdout


def shown(figure: dict[str, Any], scale: float = 1, digits: int = 2) -> str:
    value, low, high = (scale * number for number in (figure["value"], *figure["interval"]))
    return f"{value:.{digits}f} [{low:.{digits}f}, {high:.{digits}f}]"


def scitldr(bench: Bench) -> Iterator[Result]:
    runs = [bench.train(f"scitldr-{method}", "scitldr") for method in ("sft", "ppo")]
    flags = ("--metrics", "rougeL", "--rewards", "[]")
    untuned, sft, ppo = bench.compare("scitldr", UNTUNED, *runs, *flags)
    yield Result("Untuned ROUGE-L", shown(untuned["metrics"]["rougeL"], 100, 1))
    gain = sft["against_first"]["rougeL"]
    yield Result("SFT's gain", shown(gain, 100, 1), "3 or more", gain["value"] >= 0.03)
    gain, (low, high) = ppo["against_first"]["rougeL"], untuned["metrics"]["rougeL"]["interval"]
    is_clear = gain["value"] > high - low and gain["interval"][0] > 0
    yield Result(
        "PPO's gain", shown(gain, 100, 1), "more than the first interval's width", is_clear
    )


def reward_model(bench: Bench, config: str, data: str, target: float) -> Iterator[Result]:
    last = bench.lines(f"{bench.train(config, data)}/metrics.jsonl")[-1]
    accuracy = last["eval/accuracy"]
    yield Result("Reward model's accuracy", f"{accuracy:.3f}", f"{target:.2f}", accuracy >= target)
    yield Result("Accuracy of length alone", f"{last['eval/length_accuracy']:.3f}")


def imdb(bench: Bench) -> Iterator[Result]:
    yield from reward_model(bench, "imdb-reward", "imdb_sentiment_pairs", 0.90)


def defacto(bench: Bench) -> Iterator[Result]:
    sft_run = bench.train("defacto-sft", "defacto_summaries")
    yield from reward_model(bench, "defacto-reward", "defacto_preferences", 0.80)
    ppo_run = bench.train("defacto-ppo", "defacto_summaries")
    # The reward model alone decides, whatever else PPO was rewarded for.
    flags = ("--rewards", "[{model: runs/defacto-reward}]", "--samples", "defacto-samples.jsonl")
    sft, ppo = bench.compare("defacto_summaries", sft_run, ppo_run, *flags)

    samples = bench.lines("defacto-samples.jsonl")
    pairs = zip(
        *([s for s in samples if s["model"] == run] for run in (sft_run, ppo_run)), strict=True
    )
    wins = fmean(b["reward"] > a["reward"] and b["completion"] != a["completion"] for a, b in pairs)
    yield Result("Articles on which PPO beats SFT", f"{wins:.1%}", "65%", wins >= 0.65)
    tokens = [model["metrics"]["response_tokens"]["value"] for model in (sft, ppo)]
    change = tokens[1] / tokens[0] - 1
    measured = f"{change:+.1%} ({tokens[0]:.1f} to {tokens[1]:.1f})"
    yield Result("PPO's change in tokens", measured, "within 25%", abs(change) <= 0.25)
    yield Result("SFT's ROUGE-L", shown(sft["metrics"]["rougeL"], 100, 1))
    rouge = ppo["against_first"]["rougeL"]
    yield Result("PPO's change in it", shown(rouge, 100, 1), "-2 or more", rouge["value"] >= -0.02)
    for name, model in (("SFT", sft), ("PPO", ppo)):
        yield Result(f"{name}'s win rate over the references", shown(model["metrics"]["win_rate"]))
    kl = bench.lines(f"{ppo_run}/metrics.jsonl")[-1]["eval/kl"]
    yield Result("PPO's held-out KL from SFT, nats a summary", f"{kl:.1f}")


def e2e(bench: Bench) -> Iterator[Result]:
    first, *_, last = bench.lines(f"{bench.train('e2e-distill', 'e2e_nlg')}/metrics.jsonl")
    before, after = first["eval/initial/teacher_kl"], last["eval/teacher_kl"]
    measured = f"{before:.3f} to {after:.3f}"
    yield Result(
        "KL to the teacher, nats a token", measured, "a third less", after <= before * 2 / 3
    )


CHECKS: dict[str, Callable[[Bench], Iterator[Result]]] = {
    check.__name__: check for check in (scitldr, imdb, defacto, e2e)
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quality", description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds the data sets")
    parser.add_argument("--only", nargs="+", choices=CHECKS, default=list(CHECKS))
    parser.add_argument("--out", type=Path, default=Path("runs/quality"), help="a new folder")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if not options.data.is_dir() or options.out.exists():
        parser.error(f"{options.data} should be a folder, and {options.out} should not exist yet")
    options.out.mkdir(parents=True)
    bench = Bench(options.data.absolute(), options.out, options.seed)

    all_met = True
    print("| Data | Figure | Measured | Target |\n|---|---|---|---|")
    for name in options.only:
        start = time.perf_counter()
        results = list(CHECKS[name](bench))
        results.append(Result("Minutes in all", f"{(time.perf_counter() - start) / 60:.0f}"))
        for result in results:
            target = result.target if result.is_met else f"{result.target}: MISSED"
            print(f"| `{name}` | {result.name} | {result.measured} | {target} |", flush=True)
            all_met &= result.is_met
    sys.exit(0 if all_met else 1)


if __name__ == "__main__":
    main()
