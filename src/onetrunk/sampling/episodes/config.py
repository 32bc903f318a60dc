"""The `environment` section."""

from typing import Annotated, Any, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from onetrunk.core.config_base import Section
from onetrunk.core.user_code import Code


class EnvironmentConfig(Section):
    tools: list[Code] = []
    """Functions that the model may call, each with type hints and a docstring, sync or async."""
    factory: Code | Annotated[dict[str, Code], Field(min_length=1)] | None = None
    """A class or function that makes an environment: one with `reset` and `step`, or one of TRL's.
    With several by name, a row's `environment` column chooses."""
    args: dict[str, Any] = {}
    """Keywords for the factory."""
    max_turns: PositiveInt = 8
    """The most replies of the model in an episode."""
    max_result_tokens: PositiveInt = 512
    """A tool's result or a later observation is cut to this length."""
    max_tokens: PositiveInt | None = None
    """The longest episode, with its prompt. By default the row's prompt and `max_turns` times the
    longest reply and result, within the model's context."""
    timeout: PositiveFloat = 60.0
    """Seconds for one call of a tool, of `reset` or of `step`. After that the episode is broken."""
    max_broken: Annotated[float, Field(ge=0, lt=1)] = 0.5
    """The run stops if a larger share of a batch's episodes is broken. A batch of fewer than 32 is
    judged with the episodes before it, unless it has several groups and all are broken."""

    @property
    def factories(self) -> dict[str, Any]:
        """Each factory by its name, which for the only one is empty."""
        return self.factory if isinstance(self.factory, dict) else {"": self.factory}

    @model_validator(mode="after")
    def _has_something_to_act_on(self) -> Self:
        if not (self.tools or self.factory):
            raise ValueError("needs tools or a factory")
        if self.args and not self.factory:
            raise ValueError("args are for a factory, and there is none")
        return self
