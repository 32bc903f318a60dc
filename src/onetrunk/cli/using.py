"""Commands for what a run has made."""

import json
import sys
from pathlib import Path

from onetrunk.cli.arguments import AsJson, Changes, Switch
from onetrunk.core.errors import UsageError


def evaluate(
    *models: str,
    data: str,
    split: str | None = None,
    config: str | None = None,
    metrics: str | None = None,
    checkpoint: str | None = None,
    samples: Path | None = None,
    as_json: AsJson = False,
    changes: Changes = (),
) -> None:
    """Compare runs or models on the same rows.

    Rewards, metrics and generation settings come from the runs. Flags change them, as in
    `--rewards.0.model runs/reward-1 --generation.beams 4`.

    Parameters
    ----------
    models
        Run folders, model folders or hub ids. The first is the baseline for the others.
    data
        A file, a folder or a hub id.
    split
        The split to read; by default the validation split.
    config
        The config of a hub set that has several.
    metrics
        Names with commas between, such as `rougeL,bleu`.
    checkpoint
        Which of a run's models: `model`, `best`, the checkpoint of a step, or the `last` of those.
    samples
        Write every completion and its scores to this new JSON Lines file.
    as_json
        Print the figures as JSON.
    """
    if not models:
        raise UsageError("Name a run or a model: onetrunk eval MODEL... --data FILE.")
    if samples is not None and (samples.exists() or not samples.parent.is_dir()):
        raise UsageError(f"--samples: {samples} should be a new file in a folder that exists.")
    _require_one_process("eval")
    from onetrunk.cli.inference.compare import compare
    from onetrunk.monitoring.terminal import show_comparison

    source = {"name": data, "split": split, "config": config} if split or config else data
    named = [] if metrics is None else [f"evaluation.metrics=[{metrics.strip('[]')}]"]
    comparison = compare(models, source, checkpoint, [*named, *changes])
    if as_json:
        print(json.dumps(comparison.report(), indent=2))
    else:
        show_comparison(comparison.report())
    if samples is not None:
        comparison.write_samples(samples)


def generate(
    model: str,
    /,
    *prompts: str,
    checkpoint: str | None = None,
    chat: bool | None = None,
    changes: Changes = (),
) -> None:
    """Try a run or a model.

    A run's template and generation settings apply. Flags change them, as in
    `--generation.temperature 0`.

    Parameters
    ----------
    model
        A run folder, a model folder or a hub id.
    prompts
        Each is answered on its own. With none, standard input is the prompt.
    checkpoint
        Which of a run's models: `model`, `best`, the checkpoint of a step, or the `last` of those.
    chat
        Send each prompt as a user's message. The default for a chat model.
    """
    if not prompts and sys.stdin.isatty():
        raise UsageError("Give a prompt: onetrunk generate MODEL PROMPT...")
    _require_one_process("generate")
    from onetrunk.cli.inference import generate as generating
    from onetrunk.monitoring.terminal import harmless, plain_console, print_line

    texts = prompts or [sys.stdin.read().removesuffix("\n")]
    completions = generating.generate(model, texts, checkpoint, chat, changes)
    print_line(plain_console(), "\n\n".join(harmless(text).strip() for text in completions))


def export(
    run: str,
    destination: Path,
    /,
    *,
    checkpoint: str | None = None,
    merge: Switch = False,
    changes: Changes = (),
) -> None:
    """Write a run's model or any of its checkpoints as a plain model folder.

    If the base model has moved, name it with `--model.name`.

    Parameters
    ----------
    run
        A run folder.
    destination
        A new or empty folder.
    checkpoint
        Which of a run's models: `model`, `best`, the checkpoint of a step, or the `last` of those.
    merge
        Add an adapter into its base, so that transformers loads the result without peft.
    """
    _require_one_process("export")
    from onetrunk.cli.inference import export as exporting

    what = exporting.export(run, destination, checkpoint, merge, changes)
    print(f"Exported {what} to {destination}")


def report(*runs: Path, output: Path | None = None) -> None:
    """Write one offline HTML page with the curves and samples of runs, finished or not.

    Parameters
    ----------
    runs
        Run folders. Several are drawn over each other.
    output
        The file to write; by default `report.html`, in the run folder if there is only one.
    """
    if not runs:
        raise UsageError("Name a run folder: onetrunk report RUN...")
    from onetrunk.monitoring.report.writing import write_report

    print(f"Wrote {write_report(runs, output)}")


def _require_one_process(command: str) -> None:
    from onetrunk.engine.ranks.environment import require_one_process  # its package imports torch

    require_one_process(command)
