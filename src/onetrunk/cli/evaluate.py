"""`onetrunk eval`. The comparison itself is in `compare`."""

import json
from pathlib import Path

from onetrunk.cli.arguments import AsJson, Changes
from onetrunk.core.errors import UsageError


def evaluate(
    *models: str,
    data: str | None = None,
    split: str | None = None,
    config: str | None = None,
    label: str | None = None,
    metrics: str | None = None,
    checkpoint: str | None = None,
    reference: str | None = None,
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
        A file, a folder or a hub id. An environment that trained without data needs none.
    split
        The split to read; by default the validation split.
    config
        The config of a hub set that has several.
    label
        What rewards get as `data_source`. If a run's rows had one, by default the data's name.
    metrics
        Names with commas between, such as `rougeL,bleu`.
    checkpoint
        Which of a run's models: `model`, `best`, the checkpoint of a step, or the `last` of those.
        By default, its newest weights.
    reference
        The model from which KL and preferences are measured, or `none`. By default, the one that
        each run began with.
    samples
        Write every completion and its scores to this new JSON Lines file. To draw several for
        each row, use `--evaluation.samples`.
    as_json
        Print the figures as JSON.
    """
    if not models:
        raise UsageError("Name a run or a model: onetrunk eval MODEL... --data FILE.")
    if samples is not None and str(samples).isdigit():
        raise UsageError(
            f"--samples names a file. For {samples} samples a row, use --evaluation.samples, or "
            f"else write ./{samples}.jsonl."
        )
    if samples is not None and (samples.exists() or not samples.parent.is_dir()):
        raise UsageError(f"--samples: {samples} should be a new file in a folder that exists.")
    samples = samples and samples.absolute()  # a reward may change the working directory
    from onetrunk.cli.compare import compare
    from onetrunk.engine.ranks.environment import require_one_process
    from onetrunk.monitoring.terminal import show_comparison

    require_one_process("eval")
    given = {"split": split, "config": config, "label": label}
    options = {key: value for key, value in given.items() if value}
    if options and data is None:
        raise UsageError(f"--{min(options)} describes the rows in --data, which is missing.")
    source = {"function" if ".py:" in str(data) else "name": data, **options} if options else data
    named = [] if metrics is None else [f"evaluation.metrics=[{metrics.strip('[]')}]"]
    comparison = compare(models, source, checkpoint, [*named, *changes], reference)
    if as_json:
        print(json.dumps(comparison.report(), indent=2))
    else:
        show_comparison(comparison.report())
    if samples is not None:
        comparison.write_samples(samples)
