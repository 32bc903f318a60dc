"""What every section of the config has in common."""

import os
import re
from typing import Annotated, Any, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationInfo, field_validator

from onetrunk.core.errors import UsageError

PathText = Annotated[
    str, BeforeValidator(lambda v: os.fspath(v) if isinstance(v, os.PathLike) else v)
]


def variable_named_by(value: Any) -> str | None:
    """Return the name in `{env: NAME}`, or None for any other value."""
    name = value.get("env") if type(value) is dict and len(value) == 1 else None
    return name if isinstance(name, str) and re.fullmatch(r"[A-Z_][A-Z0-9_]*", name) else None


def read_variables(key: str, value: Any) -> Any:
    """Replace each `{env: NAME}` by that variable's text. What holds none stays the same object."""
    if name := variable_named_by(value):
        if not os.environ.get(name):
            raise UsageError(f"{key}: the environment variable {name} is not set.")
        return os.environ[name]
    if type(value) not in (dict, list):
        return value
    items = value if isinstance(value, dict) else dict(enumerate(value))
    read = {at: read_variables(f"{key}.{at}", item) for at, item in items.items()}
    if all(read[at] is item for at, item in items.items()):
        return value
    return read if isinstance(value, dict) else list(read.values())


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @field_validator("*", mode="before")
    @classmethod
    def _booleans_are_not_numbers(cls, value: Any, info: ValidationInfo) -> Any:
        """Refuse a boolean for a number, since `top_layers: yes` would be taken for 1."""
        kind = cls.model_fields[str(info.field_name)].annotation
        if isinstance(value, bool) and bool not in (kind, *get_args(kind)):
            raise ValueError("is not a switch, so it takes neither true nor false")
        return value
