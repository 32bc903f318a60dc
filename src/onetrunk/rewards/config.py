"""The entries of the `rewards` section."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Self

import httpx2
import torch
from pydantic import (
    AfterValidator,
    BeforeValidator,
    Discriminator,
    Field,
    NonNegativeInt,
    Tag,
    field_validator,
    model_validator,
)

from onetrunk.calls import Call, function_entry
from onetrunk.errors import UsageError
from onetrunk.layout import SAVED_MODELS
from onetrunk.metrics.config import MetricConfig
from onetrunk.ops.precision import Numerics, Precision, Quantization
from onetrunk.rewards.protocol import TOKEN_VARIABLE
from onetrunk.runtime.hardware import device_named
from onetrunk.section import PathText, Section
from onetrunk.template import Template

_TOKEN_ELSEWHERE = f"Run folders get shared, so put a token in the environment, as {TOKEN_VARIABLE}"


def _device(name: str) -> str:
    if not re.fullmatch(r"cpu|cuda(:(0|[1-9][0-9]?))?", name):
        raise ValueError(f"should be cpu, cuda or a GPU such as cuda:1, but is {name!r}")
    return name


def _url(url: str) -> str:
    """No message repeats it, since it may hold a secret."""
    try:
        parts = httpx2.URL(url)
        has_port = parts.port is None or 0 < parts.port < 2**16
        is_address = parts.scheme in ("http", "https") and parts.host.encode("idna") and has_port
    except (httpx2.InvalidURL, ValueError):
        is_address = False
    if not is_address or " " in url:
        raise ValueError("should be an address such as http://127.0.0.1:8000")
    if parts.userinfo or "?" in url or "#" in url:
        raise ValueError(f"should have no user, password or query. {_TOKEN_ELSEWHERE}")
    return url.rstrip("/")


def _token_variable(name: str) -> str:
    """Otherwise another's config could send any secret of the environment to its own server."""
    if not re.fullmatch(r"ONETRUNK_\w+", name, re.ASCII):
        raise ValueError("should be the name of an environment variable that starts with ONETRUNK_")
    return name


def _reward_entry(entry: Any) -> Any:
    if isinstance(entry, Mapping) and {"url", "token"} <= entry.keys():
        raise ValueError(f"takes no token. {_TOKEN_ELSEWHERE}")
    return {"url": entry} if isinstance(entry, str) and "://" in entry else function_entry(entry)


class _Reward(Section):
    name: str | None = None
    weight: float = 1.0


class FunctionConfig(Call):
    name: str | None = None


class FunctionRewardConfig(FunctionConfig, _Reward):
    pass


class ClassifierRewardConfig(_Reward):
    model: PathText
    label: str | int | None = None
    template: str | None = None
    subtract_reference: bool = False
    device: Annotated[str, AfterValidator(_device)] | None = None  # the policy's
    precision: Precision | None = None  # model.precision
    quantization: Quantization | None = None
    trust_remote_code: bool = False

    def numerics(self, policy_device: torch.device, policy_precision: Precision) -> Numerics:
        device = device_named(self.device, policy_device)
        return Numerics.of(device, self.precision or policy_precision, self.quantization)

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


class UrlRewardConfig(_Reward):
    url: Annotated[str, AfterValidator(_url)]
    timeout: Annotated[float, Field(gt=0, le=24 * 3600)] = 300.0  # seconds, for one request
    retries: NonNegativeInt = 8
    token_env: Annotated[str, AfterValidator(_token_variable)] | None = None

    @property
    def default_name(self) -> str:
        return "url"  # not the address, which may change on resume


def entry_kind(entry: Any) -> str | None:
    if isinstance(entry, str):
        return "<metric>"
    keys = entry if isinstance(entry, Mapping) else getattr(type(entry), "model_fields", ())
    # A metric may name a model of its own.
    possible = ("function", "metric" if "metric" in keys else "model", "url")
    kinds = [kind for kind in possible if kind in keys]
    return f"<{kinds[0]}>" if len(kinds) == 1 else None


RewardConfig = Annotated[
    Annotated[FunctionRewardConfig, Tag("<function>")]
    | Annotated[ClassifierRewardConfig, Tag("<model>")]
    | Annotated[MetricRewardConfig, Tag("<metric>")]
    | Annotated[UrlRewardConfig, Tag("<url>")],
    Discriminator(
        entry_kind,
        custom_error_type="reward_kind",
        custom_error_message="should have exactly one of 'function', 'model', 'metric' and 'url'",
    ),
    BeforeValidator(_reward_entry),
]


def entry_names(key: str, configs: Sequence[Any]) -> list[str]:
    """The name under which each entry is logged. Equal default names are numbered."""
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
