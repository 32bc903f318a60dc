"""The command line. Nothing heavy is imported until a command runs."""

import json
import os
import re
import signal
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import App, CycloptsError, Parameter, validators

from onetrunk import recipes
from onetrunk.errors import TrainingError, UsageError, is_echo

_ECHO_SECONDS = 4

app = App(name="onetrunk", help="RLHF for Hugging Face models.", result_action="return_none")

Changes = Annotated[tuple[str, ...], Parameter(name="--set", show=False)]
Switch = Annotated[bool, Parameter(negative="")]


@app.command
def train(
    config: str,
    /,
    *overrides: Annotated[str, Parameter(allow_leading_hyphen=True)],
    resume: Switch = False,
    overwrite: Switch = False,
) -> None:
    """Train a model.

    Parameters
    ----------
    config
        A YAML file, the name of a bundled recipe, or a run folder.
    overrides
        Keys to change, such as `--optimizer.lr 3e-5 --run.dir runs/mine`.
    resume
        Go on from the run folder's newest checkpoint, or start if it has none.
    overwrite
        Replace the run that `run.dir` holds.
    """
    from onetrunk.config.runs import config_to_train

    # Checked before the slower import below.
    checked = config_to_train(config, overrides, in_place=resume or overwrite)
    from onetrunk import loop

    loop.train(checked, resume=resume, overwrite=overwrite)


@app.command
def plan(
    config: str,
    /,
    *,
    device: Literal["cpu", "cuda"] | None = None,
    processes: Annotated[int | None, Parameter(validator=validators.Number(gte=1))] = None,
    as_json: Annotated[bool, Parameter(name="--json", negative="")] = False,
    changes: Changes = (),
) -> None:
    """Predict a job's memory and show its settings, without loading weights.

    Flags change keys as in `train`, such as `--memory.limit 80GiB`.

    Parameters
    ----------
    config
        A YAML file, or the name of a bundled recipe.
    device
        The kind of device to plan for, also one that this machine lacks.
    processes
        Plan for so many devices, in place of `distributed.processes`.
    as_json
        Print the plan as JSON.
    """
    from onetrunk.config.reading import load_config

    checked = load_config(config, [f"--{change}" for change in changes])
    from onetrunk.display.plan import show_plan
    from onetrunk.training.start import plan_training

    verdict = plan_training(checked, device, processes)
    if as_json:
        print(json.dumps(verdict.report(), indent=2))
    else:
        show_plan(verdict)


@app.command(name="eval")
def evaluate(
    *models: str,
    data: str,
    split: str | None = None,
    config: str | None = None,
    metrics: str | None = None,
    checkpoint: str | None = None,
    samples: Path | None = None,
    as_json: Annotated[bool, Parameter(name="--json", negative="")] = False,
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
    from onetrunk.display.comparison import show_comparison
    from onetrunk.using.compare import compare

    source = {"name": data, "split": split, "config": config} if split or config else data
    named = [] if metrics is None else [f"evaluation.metrics=[{metrics.strip('[]')}]"]
    comparison = compare(models, source, checkpoint, [*named, *changes])
    if as_json:
        print(json.dumps(comparison.report(), indent=2))
    else:
        show_comparison(comparison.report())
    if samples is not None:
        comparison.write_samples(samples)


@app.command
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
    from onetrunk.display.console import harmless, plain_console, print_line
    from onetrunk.using import generate as generating

    texts = prompts or [sys.stdin.read().removesuffix("\n")]
    completions = generating.generate(model, texts, checkpoint, chat, changes)
    print_line(plain_console(), "\n\n".join(harmless(text).strip() for text in completions))


@app.command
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
    from onetrunk.using import export as exporting

    what = exporting.export(run, destination, checkpoint, merge, changes)
    print(f"Exported {what} to {destination}")


@app.command
def serve_reward(
    model: str,
    /,
    *,
    host: str = "127.0.0.1",
    port: Annotated[int, Parameter(validator=validators.Number(gte=0, lte=65535))] = 8000,
    token: str | None = None,
    max_request_size: str = "16MiB",
    label: str | None = None,
    template: str | None = None,
    subtract_reference: Switch = False,
    device: str | None = None,
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto",
    quantization: Literal["nf4", "int8"] | None = None,
    trust_remote_code: Switch = False,
    memory_limit: str = "auto",
    batch_tokens: Annotated[int | None, Parameter(validator=validators.Number(gte=1))] = None,
) -> None:
    """Serve a reward model over HTTP, for `url` rewards.

    Parameters
    ----------
    model
        A reward model's run folder, or the folder or hub id of a sequence classifier.
    host
        The address to listen on. By default only this machine can connect.
    port
        The port to listen on; 0 takes any free one.
    token
        A secret that clients must send; by default that in `ONETRUNK_REWARD_TOKEN`, if any.
    max_request_size
        The largest body of a request.
    label
        The name or index of the class whose probability is the score.
    template
        The text to read, such as `{prompt} {completion}`.
    subtract_reference
        Subtract the score of each row's first reference.
    device
        `cpu`, `cuda` or a GPU such as `cuda:1`; by default a GPU, if there is one.
    precision
        Of the model's weights and products.
    quantization
        Store the weights in 4 or 8 bits.
    trust_remote_code
        Let the model's own code run.
    memory_limit
        The most to use of the device's memory, such as `6GiB`.
    batch_tokens
        The most tokens in one pass of the model; by default chosen to fit.
    """
    from onetrunk.serving.command import serve

    reward = {
        "model": model,
        "label": label,
        "template": template,
        "subtract_reference": subtract_reference,
        "device": device,
        "precision": precision,
        "quantization": quantization,
        "trust_remote_code": trust_remote_code,
    }
    memory = {"limit": memory_limit, "micro_batch_tokens": batch_tokens or "auto"}
    serve(reward, memory, host, port, token, max_request_size)


@app.command(name="recipes")
def show_recipes(name: str | None = None, /) -> None:
    """List the bundled recipes, or print one to start from.

    Parameters
    ----------
    name
        The recipe to print.
    """
    if name is not None:
        print(recipes.text(name), end="")
        return
    for known in recipes.names():
        print(f"{known:<14} {recipes.summary(known)}")


def _with_keys_as_changes(arguments: Sequence[str]) -> Iterator[str]:
    """The parser would take `--data.template` for a part of `--data`."""
    remaining = iter(arguments)
    for argument in remaining:
        if argument == "--":
            yield from (argument, *remaining)
        elif not re.match(r"--(\w+\.|(rewards|generation|model)(=|$))", argument):
            yield argument
        elif "=" in argument:
            yield f"--set={argument[2:]}"
        elif (value := next(remaining, None)) is not None:
            yield f"--set={argument[2:]}={value}"
        else:
            raise UsageError(f"{argument} needs a value.")


def _report(error: Exception) -> None:
    """A launcher ends all its processes when one exits, so the first to speak is the only one."""
    if is_echo(error) or os.environ.get("LOCAL_RANK", "0") != "0":
        time.sleep(_ECHO_SECONDS * (1 + is_echo(error)))
    print(f"error: {error}", file=sys.stderr)


def main(arguments: Sequence[str] | None = None) -> None:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    if arguments and arguments[0].startswith("--local_rank="):  # the deepspeed launcher adds it
        del arguments[0]
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        if arguments[:1] in (["plan"], ["eval"], ["generate"], ["export"]):
            arguments = list(_with_keys_as_changes(arguments))
        app(arguments, exit_on_error=False, print_error=False)
    except (UsageError, CycloptsError, TrainingError) as error:
        _report(error)
        sys.exit(1 if isinstance(error, TrainingError) else 2)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
