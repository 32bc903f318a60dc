"""The `evaluation` section."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Discriminator, PositiveInt, Tag

from onetrunk.calls import function_entry
from onetrunk.decode.config import GenerationChanges
from onetrunk.metrics.config import MetricConfig
from onetrunk.rewards.config import FunctionConfig, entry_kind
from onetrunk.section import Section

MetricEntry = Annotated[
    Annotated[MetricConfig, Tag("<metric>")] | Annotated[FunctionConfig, Tag("<function>")],
    Discriminator(
        entry_kind,
        custom_error_type="metric_kind",
        custom_error_message="should be a metric's name, or have one of 'metric' and 'function'",
    ),
    BeforeValidator(function_entry),
]


class EvaluationConfig(Section):
    metrics: list[MetricEntry] = []
    generation: GenerationChanges = GenerationChanges()
    max_rows: PositiveInt | None = None
    before_training: bool = True
    best: str | None = None  # the figure by which `best/` is chosen; by the method
    best_is: Literal["auto", "highest", "lowest"] = "auto"


def is_perplexity(entry: MetricConfig | FunctionConfig) -> bool:
    """The one metric that asks the model about given text, where the others read its own."""
    return isinstance(entry, MetricConfig) and entry.metric == "perplexity"
