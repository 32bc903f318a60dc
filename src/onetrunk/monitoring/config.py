"""The entries of the `trackers` section."""

import inspect
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Discriminator,
    Field,
    PlainValidator,
    Tag,
    model_validator,
)

from onetrunk.core.config_base import PathText, Section
from onetrunk.core.errors import UsageError, suggest
from onetrunk.core.user_code import import_object, instantiate, is_reference
from onetrunk.monitoring.callbacks import Callback

_EVENTS = [name for name in vars(Callback) if name.startswith("on_")]

NAMES = ("tensorboard", "wandb", "mlflow")

_Text = Annotated[str, Field(min_length=1)]


def _is_subclass(value: Any) -> bool:
    return inspect.isclass(value) and issubclass(value, Callback)


def _check_callback(value: Any) -> Any:
    if is_reference(value) or _is_subclass(value) or isinstance(value, Callback):
        return value
    raise ValueError("should be a onetrunk.Callback, written as file.py:Class or module:Class")


class CallbackConfig(Section):
    callback: Annotated[str | Callback | type[Callback], PlainValidator(_check_callback)]
    """A subclass of `onetrunk.Callback`, as `file.py:Class` or `module:Class`. In Python, also the
    class or an instance. On its own, it stands for an entry."""
    args: dict[str, Any] = {}
    """Keywords with which the class is built."""

    @model_validator(mode="before")
    @classmethod
    def _on_its_own(cls, entry: Any) -> Any:
        return entry if isinstance(entry, Mapping | cls) else {"callback": entry}

    @model_validator(mode="after")
    def _args_have_a_use(self) -> Self:
        if self.args and isinstance(self.callback, Callback):
            raise ValueError("args are for building a class, and this callback is already built")
        return self

    def build(self, key: str) -> Callback:
        found: Any = self.callback
        if isinstance(found, str):
            found = import_object(f"{key}.callback", found)
            if not _is_subclass(found):
                raise UsageError(f"{key}.callback: it should be a subclass of onetrunk.Callback.")
        callback = found if isinstance(found, Callback) else instantiate(key, found, self.args)
        for name in dir(type(callback)):
            if name.startswith("on_") and name not in _EVENTS:
                raise UsageError(f"{key}: {name} would never be called. {suggest(name, _EVENTS)}")
        return callback


def _refuse_secrets(uri: str) -> str:
    # No message repeats the URI, since it may hold a secret.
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
    uri: Annotated[PathText, Field(min_length=1), AfterValidator(_refuse_secrets)] | None = None
    """A server or a database. By default `MLFLOW_TRACKING_URI`, or else one in the run folder."""
    experiment: _Text | None = None
    """The experiment, made if it is new. By default `MLFLOW_EXPERIMENT_NAME`, or `onetrunk`."""
    run_name: _Text | None = None
    """The name that is shown. By default, the run folder's."""


def _name(entry: Any) -> Any:
    return entry.get("name") if isinstance(entry, Mapping) else getattr(entry, "name", None)


def _parse_tracker_entry(entry: Any) -> Any:
    entry = {"name": entry} if isinstance(entry, str) else entry
    if (name := _name(entry)) is None:
        raise ValueError(f"needs a name, which is one of {', '.join(NAMES)}")
    if name not in NAMES:
        hint = suggest(str(name).lower(), NAMES)
        raise ValueError(f"there is no tracker {name!r}. {hint}".rstrip("."))
    return entry


TrackerConfig = Annotated[
    Annotated[TensorBoardConfig, Tag("<tensorboard>")]
    | Annotated[WandbConfig, Tag("<wandb>")]
    | Annotated[MlflowConfig, Tag("<mlflow>")],
    Discriminator(lambda entry: f"<{_name(entry)}>"),
    BeforeValidator(_parse_tracker_entry),
]
