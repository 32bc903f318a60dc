"""The `generation` and `sampler` sections, and NLPO's mask."""

from collections.abc import Generator
from functools import partial
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import (
    AfterValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from onetrunk.core.addresses import check_url
from onetrunk.core.config_base import PathText, Section

TOKEN_VARIABLE = "ONETRUNK_VLLM_TOKEN"

Mass = Annotated[float, Field(gt=0, le=1)]
StopString = Annotated[str, Field(min_length=1)]


class GenerationConfig(Section):
    max_new_tokens: PositiveInt = 48
    """The longest response. The stop token counts."""
    min_new_tokens: NonNegativeInt = 0
    """No stop ends a response before it has this many tokens."""
    temperature: NonNegativeFloat = 1.0
    """It divides the logits of policy and reference alike. 0 is greedy, which RL takes only in
    evaluation."""
    top_k: PositiveInt | None = None
    """Sample among so many of the likeliest tokens."""
    top_p: Mass | None = None
    """Sample among the likeliest tokens that have this mass, after the temperature and `top_k`."""
    stop: list[StopString] = []
    """Strings that end a response. They are cut from the completion."""
    stop_ids: list[NonNegativeInt] = []
    """Token ids that end a response, beside every EOS that the model or tokenizer declares."""
    beams: PositiveInt = 1
    """Above 1, beam search, which needs `temperature: 0`."""
    length_penalty: float = 1.0
    """A finished beam's log-prob is divided by its length to this power, as in transformers."""
    guidance: NonNegativeFloat = 1.0
    """The weight of ILQL's Q heads, if the model has them."""

    @model_validator(mode="after")
    def _minimum_is_reachable(self) -> Self:
        if self.min_new_tokens > self.max_new_tokens:
            raise ValueError(
                f"min_new_tokens ({self.min_new_tokens}) is above max_new_tokens "
                f"({self.max_new_tokens})"
            )
        return self

    @model_validator(mode="after")
    def _options_apply(self) -> Self:
        if self.beams > 1 and self.temperature > 0:
            raise ValueError("beam search does not sample, so it needs temperature: 0")
        if self.temperature == 0 and (self.top_k or self.top_p):
            raise ValueError("top_k and top_p restrict sampling, and temperature 0 does not sample")
        if self.beams == 1 and self.length_penalty != 1:
            raise ValueError("length_penalty ranks beams, so it needs beams above 1")
        return self


class MaskConfig(Section):
    top_k: PositiveInt | None = None
    """Allow so many of the mask policy's likeliest tokens, in place of `top_p`."""
    top_p: Mass | None = Field(default_factory=lambda values: None if values["top_k"] else 0.9)
    """Allow the fewest of its likeliest tokens that have this mass; 0.9 without `top_k`. At 1, NLPO
    is PPO."""
    min_tokens: PositiveInt = Field(default_factory=lambda values: min(values["top_k"] or 100, 100))
    """The fewest tokens that a mask keeps: 100, or `top_k` if that is less."""
    refresh_every: PositiveInt = 5
    """The mask policy takes the policy's weights after every so many steps."""
    in_evaluation: bool = False
    """Evaluate through the mask, with beams too."""

    @model_validator(mode="after")
    def _is_of_one_kind(self) -> Self:
        if (self.top_k is None) == (self.top_p is None):
            raise ValueError("set one of top_p and top_k, and leave the other null")
        if self.top_k is not None and self.min_tokens > self.top_k:
            raise ValueError(f"min_tokens ({self.min_tokens}) is above top_k ({self.top_k})")
        return self

    def excludes_any(self, vocabulary: int) -> bool:
        return self.top_p != 1 and (self.top_k or self.min_tokens) < vocabulary


class GenerationChanges(Section):
    """The keys that evaluation sets otherwise. The rest are those of `generation`."""

    max_new_tokens: PositiveInt | None = None
    min_new_tokens: NonNegativeInt | None = None
    temperature: NonNegativeFloat | None = None
    top_k: PositiveInt | None = None
    top_p: Mass | None = None
    stop: list[StopString] | None = None
    stop_ids: list[NonNegativeInt] | None = None
    beams: PositiveInt | None = None
    length_penalty: float | None = None
    guidance: NonNegativeFloat | None = None

    def __iter__(self) -> Generator[tuple[str, Any], None, None]:
        """Yield only the keys that were given, so that `top_k: null` turns top-k off in a copy."""
        for key, value in super().__iter__():
            if value is not None or key in self.model_fields_set & {"top_k", "top_p"}:
                yield key, value

    def applied_to(self, base: GenerationConfig) -> GenerationConfig:
        implied: dict[str, Any] = {}
        if self.temperature == 0 or (self.beams or 1) > 1:
            implied = {"temperature": 0, "top_k": None, "top_p": None}
        if self.temperature or self.beams == 1:
            implied |= {"beams": 1, "length_penalty": 1}
        return GenerationConfig(**dict(base) | implied | dict(self))


class SamplerConfig(Section):
    engine: Literal["local", "vllm"] = "local"
    """`local` samples from the policy itself, and `vllm` from a server that has a copy."""
    python: PathText | None = None
    """The environment that has vLLM, or its interpreter. By default, this one."""
    devices: Annotated[list[NonNegativeInt], Field(min_length=1)] | None = None
    """The GPUs over which vLLM splits the model. By default it shares the first process's."""
    flags: list[str] = []
    """More flags for the server, such as `[--max-num-seqs=128]`."""
    url: Annotated[str, AfterValidator(partial(check_url, TOKEN_VARIABLE))] | None = None
    """The address of a server that is already running, in place of the three keys above."""
    dir: PathText | None = None
    """A folder through which weights reach the server. By default, the temporary one."""
    merge: bool = False
    """Send an adapter merged into the whole model, for a family to which vLLM cannot add one."""
    timeout: PositiveFloat = 1800.0
    """Seconds for which the server may take to start, or answer no request at all."""
    staleness: Annotated[int, Field(ge=0, le=1)] = 0
    """With 1, the next step is sampled during this one's rewards and update."""
    correction: Annotated[float, Field(ge=1)] | None = 2.0
    """C, the largest weight that a token gets in the [sampler
    correction](samplers.md#sampler-correction). `null` turns that off."""

    def find_devices(self, own: torch.device) -> tuple[torch.device, ...] | None:
        """List the devices here on which the server runs, or return None if there is no server."""
        if self.engine == "local":
            return None
        if self.devices:
            return tuple(torch.device("cuda", number) for number in self.devices)
        return () if self.url else (own,)

    @model_validator(mode="after")
    def _keys_apply(self) -> Self:
        changed = [key for key, value in self if value != type(self).model_fields[key].default]
        if self.engine == "local" and (idle := [key for key in changed if key != "correction"]):
            raise ValueError(f"{idle[0]} is for a server, so it needs engine: vllm")
        if self.url and (idle := [key for key in changed if key in ("python", "devices", "flags")]):
            raise ValueError(f"{idle[0]} is for starting a server, and url names one that runs")
        if self.devices and len(set(self.devices)) < len(self.devices):
            raise ValueError("devices names a GPU twice")
        return self
