"""The `evaluation` section."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Discriminator, FiniteFloat, PositiveInt, Tag

from onetrunk.core.config_base import Section
from onetrunk.core.user_code import function_entry
from onetrunk.sampling.config import GenerationChanges, GenerationConfig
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
    samples: PositiveInt = 1
    """Responses drawn for each row. Above 1, figures are means over them all, and there is
    [pass@k](evaluation.md#several-samples-a-row)."""
    pass_by: str | None = None
    """The figure that decides whether a sample passes, such as `reward/correct` or `exact_match`.
    By default the first reward, or else the first metric that scores each sample."""
    pass_score: FiniteFloat = 1.0
    """A sample passes with at least this score, or at most this if lower is better."""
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

    @property
    def pass_ks(self) -> list[int]:
        """The k of each pass@k: the powers of two below `samples`, and `samples` itself."""
        if self.samples == 1 and self.pass_by is None and self.pass_score == 1:
            return []
        return [*(2**power for power in range((self.samples - 1).bit_length())), self.samples]

    def require_variety(self, generation: GenerationConfig) -> None:
        if self.samples > 1 and generation.temperature == 0:
            raise ValueError(
                f"evaluation.samples: all {self.samples} would be the same, since greedy decoding "
                "and beams draw nothing. Set it to 1, or evaluation.generation.temperature above 0"
            )


def is_perplexity(entry: MetricEntry) -> bool:
    """Tell whether this is the one metric that reads given text, and not the model's own."""
    return isinstance(entry, MetricConfig) and entry.metric == "perplexity"
