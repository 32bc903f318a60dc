"""The `evaluation` section."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Discriminator, PositiveInt, Tag

from onetrunk.core.config_base import Section
from onetrunk.core.user_code import function_entry
from onetrunk.sampling.config import GenerationChanges
from onetrunk.scoring.metrics.config import MetricConfig
from onetrunk.scoring.rewards.config import FunctionConfig, JudgeConfig, entry_kind

BLANK_ROWS = 64  # episodes, each with a seed of its own, for an environment without data

MetricEntry = Annotated[
    Annotated[MetricConfig, Tag("<metric>")]
    | Annotated[FunctionConfig, Tag("<function>")]
    | Annotated[JudgeConfig, Tag("<judge>")],
    Discriminator(
        entry_kind,
        custom_error_type="metric_kind",
        custom_error_message=(
            "should be a metric's name, or have one of 'metric', 'function' and 'judge'"
        ),
    ),
    BeforeValidator(function_entry),
]


class EvaluationConfig(Section):
    metrics: list[MetricEntry] = []
    """Each is logged as `eval/<name>`. A name or a function on its own stands for an entry."""
    generation: GenerationChanges = GenerationChanges()
    """Those keys of `generation` that differ from training. `temperature: 0` is greedy; `beams`
    implies it, and both turn `top_k` and `top_p` off."""
    max_rows: PositiveInt | None = None
    """Evaluate on this many rows, evenly spread. By default on all, or on 64 episodes of an
    environment without data."""
    before_training: bool = True
    """Also evaluate the model as it was loaded."""
    best: str | None = None
    """The figure by which `best/` is chosen. By default `reward` where there are rewards, else the
    first metric that reads the text, else the loss. For a reward model, `accuracy`."""
    best_is: Literal["auto", "highest", "lowest"] = "auto"
    """`auto` is lowest for `loss`, `teacher_kl`, `truncated`, `ter`, `repetition` and
    `perplexity`."""


def is_perplexity(entry: MetricEntry) -> bool:
    """Tell whether this is the one metric that reads given text, and not the model's own."""
    return isinstance(entry, MetricConfig) and entry.metric == "perplexity"
