"""The `generation` section."""

from typing import Annotated, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from onetrunk.section import Section


class GenerationConfig(Section):
    max_new_tokens: PositiveInt = 48
    min_new_tokens: NonNegativeInt = 0
    temperature: PositiveFloat = 1.0
    top_k: PositiveInt | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    stop: list[Annotated[str, Field(min_length=1)]] = []
    stop_ids: list[NonNegativeInt] = []

    @model_validator(mode="after")
    def _minimum_is_reachable(self) -> Self:
        if self.min_new_tokens > self.max_new_tokens:
            raise ValueError(
                f"min_new_tokens ({self.min_new_tokens}) is above max_new_tokens "
                f"({self.max_new_tokens})"
            )
        return self
