"""Reward, metric and data pool classes that were written for RL4LMs.

`Reward`, `Metric` and `pool` go into a config, with the class's path in `args.wraps` and its own
arguments in `args.args`. The other names stand in for those that such a class imports.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, Self

from onetrunk.core.errors import UsageError
from onetrunk.core.template import Template
from onetrunk.core.types import Ids, Row
from onetrunk.core.user_code import import_object, instantiate, is_reference
from onetrunk.data.columns.names import STANDARD_COLUMNS
from onetrunk.data.columns.table import references_of
from onetrunk.scoring.rewards.scorer import as_plain

__all__ = [
    "BaseMetric",
    "BatchedRewardFunction",
    "Metric",
    "Observation",
    "Reward",
    "RewardFunction",
    "Sample",
    "TextGenPool",
    "pool",
]

_Args = dict[str, Any] | None


@dataclass(frozen=True)
class Observation:
    prompt_or_input_text: str
    context_text: str  # the response so far
    target_or_reference_texts: list[str]
    action_history: list[str]  # its tokens
    meta_info: dict[str, Any]


class RewardFunction(ABC):
    @abstractmethod
    def __call__(
        self,
        current_observation: Observation,
        action: int,
        next_observation: Observation,
        done: bool,
        meta_info: dict[str, Any] | None = None,
    ) -> float: ...


class BatchedRewardFunction(ABC):
    @abstractmethod
    def __call__(
        self,
        prompt_texts: list[str],
        gen_texts: list[str],
        ref_texts: list[list[str]],
        dones: list[bool],
        meta_infos: list[dict[str, Any]] | None = None,
    ) -> list[float]: ...


class BaseMetric(ABC):
    @abstractmethod
    def compute(
        self,
        prompt_texts: list[str],
        generated_texts: list[str],
        reference_texts: list[list[str]],
        meta_infos: list[dict[str, Any]] | None = None,
        model: Any = None,
        split_name: str | None = None,
    ) -> dict[str, tuple[list[float] | None, float]]: ...


@dataclass
class Sample:
    id: Any
    prompt_or_input_text: str
    references: list[str]
    meta_data: dict[str, Any] | None = None


class TextGenPool(ABC):
    def __init__(self, samples: list[Sample]) -> None:
        self._samples = samples

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, index: int) -> tuple[Sample, float]:
        return self._samples[index], 1.0  # and its weight

    @classmethod
    @abstractmethod
    def prepare(cls, split: str, **args: Any) -> Self: ...


class Reward:
    """A `RewardFunction` or a `BatchedRewardFunction`. Either gives a score for each token."""

    def __init__(self, wraps: Any, args: _Args = None, template: str | None = None) -> None:
        self._reward = instantiate("the reward's args", _import_class(wraps), args or {})
        self._template = _parse_template(template)
        # By name, since the class may still inherit from RL4LMs' own.
        bases = [base.__name__ for base in type(self._reward).__mro__]
        self._is_batched = "BatchedRewardFunction" in bases

    def __call__(
        self,
        prompts: list[str],
        completions: list[str],
        completion_ids: list[Ids],
        tokenizer: Any,
        **columns: list[Any],
    ) -> list[list[float]]:
        episodes = [
            list(_replay_episode(row, text, ids, tokenizer))
            for row, text, ids in zip(
                _build_rows(prompts, columns, self._template),
                completions,
                completion_ids,
                strict=True,
            )
        ]
        if self._is_batched:
            return self._score_batch(episodes)
        return [
            [
                self._reward(seen[at], token, seen[at + 1], at + 1 == len(ids), seen[at].meta_info)
                for at, token in enumerate(ids)
            ]
            for seen, ids in zip(episodes, completion_ids, strict=True)
        ]

    def _score_batch(self, episodes: list[list[Observation]]) -> list[list[float]]:
        states = [state for seen in episodes for state in seen[1:]]
        scores = self._reward(
            [state.prompt_or_input_text for state in states],
            [state.context_text for state in states],
            [state.target_or_reference_texts for state in states],
            [state is seen[-1] for seen in episodes for state in seen[1:]],
            [state.meta_info for state in states],
        )
        if len(scores) != len(states):
            raise UsageError(f"returned {len(scores)} scores for {len(states)} tokens.")
        remaining = iter(as_plain(scores))
        return [[next(remaining) for _ in seen[1:]] for seen in episodes]


class Metric:
    """A `BaseMetric`. It gets no `model`."""

    def __init__(self, wraps: Any, args: _Args = None, template: str | None = None) -> None:
        self._metric = instantiate("the metric's args", _import_class(wraps), args or {})
        self._template = _parse_template(template)

    def __call__(
        self, prompts: list[str], completions: list[str], **columns: list[Any]
    ) -> dict[str, Any]:
        columns.pop("completion_ids", None)  # which is no column of the data
        rows = _build_rows(prompts, columns, self._template)
        prompts = [row["prompt"] for row in rows]
        references, metas = list(map(references_of, rows)), list(map(_meta, rows))
        found = self._metric.compute(prompts, completions, references, metas, None, "val")
        return {name: _choose_figure(len(rows), *as_plain(pair)) for name, pair in found.items()}


def pool(wraps: Any, split: str, args: _Args = None) -> list[Row]:
    """Load the samples of a `TextGenPool` as rows."""
    samples = _import_class(wraps).prepare({"validation": "val"}.get(split, split), **args or {})
    return [
        {
            "prompt": sample.prompt_or_input_text,
            "references": list(sample.references or []),
            "meta_data": sample.meta_data,
        }
        for sample, _weight in samples
    ]


def _import_class(name: Any) -> Any:
    if not (callable(name) or is_reference(name)):
        raise UsageError(
            f"args.wraps: {name!r} should be written as file.py:Class or module:Class."
        )
    return name if callable(name) else import_object("args.wraps", name)


def _parse_template(text: str | None) -> Template:
    try:
        template = Template(text or "{prompt}")
    except ValueError as error:
        raise UsageError(f"args.template: {error}.") from None
    if template.fields != ["prompt"]:
        raise UsageError("args.template: its only place should be {prompt}.")
    return template


def _build_rows(prompts: list[str], columns: dict[str, list[Any]], template: Template) -> list[Row]:
    return [
        {name: values[at] for name, values in columns.items()}
        | {"prompt": template.prompt({"prompt": prompt})}
        for at, prompt in enumerate(prompts)
    ]


def _meta(row: Row) -> dict[str, Any]:
    if "meta_data" in row:
        return row["meta_data"] or {}
    return {name: value for name, value in row.items() if name not in STANDARD_COLUMNS}


def _replay_episode(row: Row, completion: str, ids: Ids, tokenizer: Any) -> Iterator[Observation]:
    """Yield the observation before the first token, and the one after each token."""
    tokens, references, meta = tokenizer.convert_ids_to_tokens(ids), references_of(row), _meta(row)
    starts = [tokenizer.decode(ids[:end], skip_special_tokens=True) for end in range(len(ids))]
    for end, text in enumerate([*starts, completion]):
        yield Observation(row["prompt"], text, references, tokens[:end], meta)


def _choose_figure(count: int, each: Sequence[Any] | None, corpus: Any) -> Any:
    """Return the samples' values, which allow an interval, if their mean is the corpus's value."""
    if not each or len(each) != count or not all(isinstance(v, int | float) for v in each):
        return corpus
    return each if corpus is None or math.isclose(fmean(each), corpus, rel_tol=1e-6) else corpus
