"""The entries of the `rewards` section."""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Discriminator,
    Field,
    NonNegativeInt,
    PositiveInt,
    Tag,
    field_validator,
    model_validator,
)

from onetrunk.core.addresses import TOKEN_ELSEWHERE, check_url
from onetrunk.core.config_base import PathText, Section
from onetrunk.core.errors import UsageError
from onetrunk.core.files import SAVED_MODELS
from onetrunk.core.template import Template, split_at_places
from onetrunk.core.user_code import Call, function_entry
from onetrunk.engine.config import FrozenModelConfig
from onetrunk.scoring.metrics.config import MetricConfig
from onetrunk.scoring.rewards.protocol import JUDGE_TOKEN_VARIABLE, TOKEN_VARIABLE


def _check_token_variable(name: str) -> str:
    # Otherwise another's config could send any secret of the environment to its own server.
    if not re.fullmatch(r"ONETRUNK_\w+", name, re.ASCII):
        raise ValueError("should be the name of an environment variable that starts with ONETRUNK_")
    return name


def _parse_reward_entry(entry: Any) -> Any:
    if isinstance(entry, Mapping) and {"url", "token"} <= entry.keys():
        raise ValueError(f"takes no token. {TOKEN_ELSEWHERE} {TOKEN_VARIABLE}")
    return {"url": entry} if isinstance(entry, str) and "://" in entry else function_entry(entry)


class _Reward(Section):
    name: str | None = None
    """The name in the logs. By default the model's, and `url` for a server."""
    weight: float = 1.0
    """Its factor in the sum of the rewards."""


class FunctionConfig(Call):
    name: str | None = None
    """The name in the logs. By default, the function's."""


class FunctionRewardConfig(FunctionConfig, _Reward):
    pass


class ClassifierRewardConfig(FrozenModelConfig, _Reward):
    model: PathText
    """The run folder of a reward model, or the hub id or folder of any sequence classifier."""
    label: str | int | None = None
    """The name or index of the class whose probability is the score. Leave it out for a one-output
    model, which gives its raw score."""
    template: str | None = None
    """The text to read, in which any column can be a place. By default a reward model's own, or
    else `{prompt}{completion}`."""
    subtract_reference: bool = False
    """Subtract the score of the row's first reference or `completion`. That removes what a score
    owes to the prompt, and reads twice the text."""

    @field_validator("template")
    @classmethod
    def _reads_the_completion(cls, template: str | None) -> str | None:
        if template is not None and not Template(template).places_completion:
            raise ValueError("should hold {completion}")
        return template

    @property
    def default_name(self) -> str:
        path = Path(self.model)
        return path.parent.name if path.name in SAVED_MODELS else path.name


class MetricRewardConfig(MetricConfig, _Reward):
    @model_validator(mode="after")
    def _scores_each_sample(self) -> Self:
        if not self.scores_each_sample:
            raise ValueError(f"{self.metric} cannot be a reward. Put it in evaluation.metrics")
        return self


class ServerConfig(Section):
    address_key: ClassVar[str]
    address_hint: ClassVar[str]  # for a server that knows no such route
    token_variable: ClassVar[str]

    timeout: Annotated[float, Field(gt=0, le=24 * 3600)] = 300.0
    """Seconds to wait for the whole answer to one request."""
    retries: NonNegativeInt = 8
    """Further tries after a connection error, a time-out, or status 429 or 5xx."""
    token_env: Annotated[str, AfterValidator(_check_token_variable)] | None = None
    """The environment variable with this server's token, if that is not `ONETRUNK_REWARD_TOKEN`,
    or for a judge `ONETRUNK_JUDGE_TOKEN`. Its name starts with `ONETRUNK_`."""


class UrlRewardConfig(ServerConfig, _Reward):
    address_key = "url"
    address_hint = "a reward server's own address, without a route"
    token_variable = TOKEN_VARIABLE

    url: Annotated[str, AfterValidator(partial(check_url, TOKEN_VARIABLE))]
    """The address of a [reward server](rewards.md#reward-servers)."""

    @property
    def default_name(self) -> str:
        return "url"  # not the address, which may change on resume


class JudgeConfig(ServerConfig):
    address_key = "judge"
    address_hint = "the base address of an OpenAI-compatible API that serves this model"
    token_variable = JUDGE_TOKEN_VARIABLE

    judge: Annotated[str, AfterValidator(partial(check_url, JUDGE_TOKEN_VARIABLE))]
    """The base address of the OpenAI-compatible API that serves [the judge](rewards.md#judges)."""
    model: Annotated[str, Field(min_length=1)]
    """The model's name on that server."""
    prompt: str
    """What the judge is asked. It has the place `{completion}` or `{transcript}`, and any column
    can be a place too."""
    name: str | None = None
    """The name in the logs. By default `judge`."""
    scale: tuple[float, float] = (0.0, 10.0)
    """The worst and the best number that the judge may give. They become the scores 0 and 1."""
    max_tokens: PositiveInt | None = 1024
    """The limit on an answer. With `null`, none is sent."""
    concurrency: Annotated[int, Field(gt=0, le=1024)] = 16
    """The most requests at a time."""
    request: dict[str, Any] = {}
    """Further fields of each request, such as `reasoning_effort`. `temperature` is 0 unless it is
    set here, and a field that is `null` is not sent."""

    @model_validator(mode="before")
    @classmethod
    def _holds_no_key(cls, entry: Any) -> Any:
        if isinstance(entry, Mapping) and entry.keys() & {"token", "key", "api_key"}:
            raise ValueError(f"takes no key. {TOKEN_ELSEWHERE} {JUDGE_TOKEN_VARIABLE}")
        return entry

    @field_validator("prompt")
    @classmethod
    def _shows_the_response(cls, prompt: str) -> str:
        if not {name for _, name in split_at_places(prompt)} & {"completion", "transcript"}:
            raise ValueError("should hold {completion} or {transcript}")
        return prompt

    @field_validator("scale")
    @classmethod
    def _rises(cls, scale: tuple[float, float]) -> tuple[float, float]:
        if scale[0] >= scale[1]:
            raise ValueError("should rise, as [1, 5] does. For lower is better, set weight: -1")
        return scale

    @field_validator("request")
    @classmethod
    def _leaves_the_question_alone(cls, request: dict[str, Any]) -> dict[str, Any]:
        if own := request.keys() & {"model", "messages", "max_tokens", "stream", "n"}:
            raise ValueError(f"cannot have {min(own)!r}, which onetrunk sets")
        return request

    @property
    def default_name(self) -> str:
        return "judge"


class JudgeRewardConfig(JudgeConfig, _Reward):
    pass


def entry_kind(entry: Any) -> str | None:
    if isinstance(entry, str):
        return "<metric>"
    keys = entry if isinstance(entry, Mapping) else getattr(type(entry), "model_fields", ())
    # A metric or a judge may name a model of its own.
    owners = [kind for kind in ("metric", "judge") if kind in keys]
    possible = ("function", "url", *(owners or ["model"]))
    kinds = [kind for kind in possible if kind in keys]
    return f"<{kinds[0]}>" if len(kinds) == 1 else None


RewardConfig = Annotated[
    Annotated[FunctionRewardConfig, Tag("<function>")]
    | Annotated[ClassifierRewardConfig, Tag("<model>")]
    | Annotated[MetricRewardConfig, Tag("<metric>")]
    | Annotated[UrlRewardConfig, Tag("<url>")]
    | Annotated[JudgeRewardConfig, Tag("<judge>")],
    Discriminator(
        entry_kind,
        custom_error_type="reward_kind",
        custom_error_message=(
            "should have exactly one of 'function', 'model', 'metric', 'url' and 'judge'"
        ),
    ),
    BeforeValidator(_parse_reward_entry),
]


def entry_names(key: str, configs: Sequence[Any]) -> list[str]:
    """Return the name under which each entry is logged. Equal default names are numbered."""
    given = [config.name for config in configs if config.name]
    if repeated := [name for name in given if given.count(name) > 1]:
        raise UsageError(f"{key}: two entries have the name {repeated[0]!r}. Rename one.")
    names: list[str] = []
    for config in configs:
        name, copy = config.name or config.default_name, 1
        while not config.name and name in given + names:
            copy += 1
            name = f"{config.default_name}_{copy}"
        names.append(name)
    return names
