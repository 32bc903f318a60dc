"""Trains the bundled recipes, and prints their held-out figures before and after.

Those that are meant for a GPU run at a smaller size. Exits with 1 if a recipe does not learn.
"""

import argparse
import shlex
import sys
from pathlib import Path

from benchmarks import markdown
from benchmarks.agents import run_command
from benchmarks.recipes.gains import Gain, Run
from benchmarks.recipes.sizes import TRIALS

_COLUMNS = ["Recipe", "Figure", "Before", "After", "Change", "Learns", "CPU seconds"]


def choose_recipes(asked: list[str], folder: Path) -> list[str]:
    """List the recipes in the order of training, with the earlier stages that the folder lacks."""
    stages = {stage for name in asked for stage in TRIALS[name].earlier_stages}
    missing = {stage for stage in stages if not (folder / "runs" / stage / "model").is_dir()}
    return [name for name in TRIALS if name in asked or name in missing]


def format_gain(gain: Gain) -> list[str]:
    digits = 3 if max(abs(gain.before), abs(gain.after)) < 10 else 1
    change = f"{gain.after - gain.before:+.{digits}f}"
    if gain.interval:
        change += " [{:.{d}f}, {:.{d}f}]".format(*gain.interval, d=digits)
    return [f"{gain.before:.{digits}f}", f"{gain.after:.{digits}f}", change]


def try_recipe(name: str, data: Path | None, folder: Path, seed: int) -> bool:
    """Train a recipe, print its rows of the table, and tell whether it learned."""
    trial, run_dir = TRIALS[name], f"runs/{name}"
    command = ["train", name, *trial.flags(data), f"--run.seed={seed}", f"--run.dir={run_dir}"]
    print(shlex.join(["onetrunk", *command]), file=sys.stderr, flush=True)
    trained = run_command(folder, *command, "--run.keep_checkpoints=0", "--overwrite")
    run, (deciding, *others) = Run(folder / run_dir), trial.figures
    has_learned = run.has_learned(deciding)
    verdict = ["yes" if has_learned else "NO", f"{trained.cpu_seconds:.0f}"]
    print(markdown.row([f"`{name}`", deciding, *format_gain(run.measure(deciding)), *verdict]))
    for figure in [*others, *filter(run.has, ["response_tokens"])]:
        print(markdown.row(["", figure, *format_gain(run.measure(figure)), "", ""]))
    sys.stdout.flush()
    return has_learned


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.recipes", description=__doc__)
    parser.add_argument("data", type=Path, nargs="?", help="the folder that holds the data sets")
    parser.add_argument("--only", nargs="+", choices=TRIALS, default=list(TRIALS))
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("runs/recipes"),
        help="the folder for the runs, in which each replaces the last one of its recipe",
    )
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)
    names, data = choose_recipes(options.only, options.out), options.data
    for name in names:
        if (needed := TRIALS[name].data_set) and not (data and (data / needed).is_dir()):
            parser.error(f"{name} needs a folder of data sets that holds {needed}/")
    options.out.mkdir(parents=True, exist_ok=True)

    print(markdown.header(_COLUMNS), flush=True)
    verdicts = [try_recipe(n, data and data.absolute(), options.out, options.seed) for n in names]
    sys.exit(0 if all(verdicts) else 1)


if __name__ == "__main__":
    main()
