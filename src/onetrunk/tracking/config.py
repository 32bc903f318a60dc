"""The entries of the `trackers` section."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Discriminator, Field, Tag

from onetrunk.errors import suggest
from onetrunk.section import PathText, Section

NAMES = ("tensorboard", "wandb", "mlflow")

_Text = Annotated[str, Field(min_length=1)]


def _without_secrets(uri: str) -> str:
    """No message repeats it, since it may hold one."""
    if "://" in uri and re.search(r"[?#]|://[^/]*:.*@|^https?://[^/]*@", uri, re.IGNORECASE):
        raise ValueError(
            "should have no password, token or query. Run folders get shared, so put such an "
            "address in the environment, as MLFLOW_TRACKING_URI"
        )
    return uri


class TensorBoardConfig(Section):
    name: Literal["tensorboard"] = "tensorboard"
    """Writes event files for TensorBoard."""
    dir: Annotated[Path, AfterValidator(Path.expanduser)] | None = None
    """A folder in which each run gets its own. By default, `tensorboard/` in the run folder."""


class WandbConfig(Section):
    name: Literal["wandb"] = "wandb"
    """Logs to Weights & Biases."""
    project: _Text | None = None
    """The project. By default `WANDB_PROJECT`, or else `onetrunk`."""
    entity: _Text | None = None
    """The user or team that owns the project. By default, the client's own choice."""
    run_name: _Text | None = None
    """The name that is shown. By default `WANDB_NAME`, or else the run folder's."""
    group: _Text | None = None
    """A name under which related runs are gathered."""
    tags: list[_Text] = []
    """Labels for the run."""
    mode: Literal["online", "offline"] | None = None
    """`offline` writes files for `wandb sync`. By default `WANDB_MODE`, or else `online`."""


class MlflowConfig(Section):
    name: Literal["mlflow"] = "mlflow"
    """Logs to MLflow."""
    uri: Annotated[PathText, Field(min_length=1), AfterValidator(_without_secrets)] | None = None
    """A server or a database. By default `MLFLOW_TRACKING_URI`, or else one in the run folder."""
    experiment: _Text | None = None
    """The experiment, made if it is new. By default `MLFLOW_EXPERIMENT_NAME`, or `onetrunk`."""
    run_name: _Text | None = None
    """The name that is shown. By default, the run folder's."""


def _name(entry: Any) -> Any:
    return entry.get("name") if isinstance(entry, Mapping) else getattr(entry, "name", None)


def _tracker_entry(entry: Any) -> Any:
    entry = {"name": entry} if isinstance(entry, str) else entry
    if (name := _name(entry)) is None:
        raise ValueError(f"needs a name, which is one of {', '.join(NAMES)}")
    if name not in NAMES:
        hint = suggest(str(name).lower(), NAMES)
        raise ValueError(f"there is no tracker {name!r}. {hint}".rstrip("."))
    return entry


def _tag(entry: Any) -> str:
    return f"<{_name(entry)}>"


TrackerConfig = Annotated[
    Annotated[TensorBoardConfig, Tag("<tensorboard>")]
    | Annotated[WandbConfig, Tag("<wandb>")]
    | Annotated[MlflowConfig, Tag("<mlflow>")],
    Discriminator(_tag),
    BeforeValidator(_tracker_entry),
]
