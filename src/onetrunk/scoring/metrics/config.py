"""An entry that names a metric, under `rewards` or under `evaluation`."""

from typing import Any, NamedTuple, Self

from pydantic import NonNegativeInt, PositiveInt, ValidationInfo, field_validator, model_validator

from onetrunk.core.config_base import PathText, Section
from onetrunk.core.errors import suggest


class _Traits(NamedTuple):
    options: tuple[str, ...] = ()
    needs_references: bool = True
    lower_is_better: bool = False
    scores_each_sample: bool = True
    source: str | None = None  # the default column, if it reads one beside the references


_ROUGE = _Traits(("column", "stem"))
_DISTINCT = _Traits(needs_references=False, scores_each_sample=False)

METRICS = {
    "rouge1": _ROUGE,
    "rouge2": _ROUGE,
    "rougeL": _ROUGE,
    "rougeLsum": _ROUGE,
    "bleu": _Traits(("column", "tokenize", "lowercase")),
    "chrf": _Traits(("column", "word_order")),
    "ter": _Traits(("column",), lower_is_better=True),
    "meteor": _Traits(("column",)),
    "cider": _Traits(("column",)),
    "parent": _Traits(("column", "source"), source="table"),
    "bertscore": _Traits(("column", "model", "layer", "rescale")),
    "bleurt": _Traits(("column", "model")),
    "summac": _Traits(
        ("source", "model", "contradiction"), needs_references=False, source="prompt"
    ),
    "exact_match": _Traits(("column",)),
    "numeric_match": _Traits(("column",)),
    "math": _Traits(("column",)),
    "length": _Traits(needs_references=False),
    "repetition": _Traits(("n",), needs_references=False, lower_is_better=True),
    "distinct1": _DISTINCT,
    "distinct2": _DISTINCT,
    "distinct3": _DISTINCT,
    "distinct4": _DISTINCT,
    "perplexity": _Traits(lower_is_better=True, scores_each_sample=False),
}
_OPTIONS = sorted({option for traits in METRICS.values() for option in traits.options})


class MetricConfig(Section):
    metric: str
    """One of the [metrics](metrics.md), such as `rougeL`."""
    name: str | None = None
    """The name in the logs. By default, the metric's."""
    column: str | None = None
    """For a metric that reads references: the data column that holds them."""
    source: str | None = None
    """The data column that a completion should be true to. For `parent` it holds a table, and is
    `table` by default. For `summac` it holds text, and is `prompt`."""
    stem: bool | None = None
    """For ROUGE: Porter stemming, which is on by default."""
    tokenize: str | None = None
    """For `bleu`: sacrebleu's tokenizer. `13a` (the default), `intl`, `char`, `zh` or `none`; with
    extra packages `ja-mecab` or `ko-mecab`; with a download too, `flores101` or `flores200`."""
    lowercase: bool | None = None
    """For `bleu`: ignore case. Off by default."""
    word_order: NonNegativeInt | None = None
    """For `chrf`: the longest word n-grams. 0 by default, and 2 gives chrF++."""
    model: PathText | None = None
    """A hub id or folder. For `bertscore` an encoder, by default `FacebookAI/roberta-large`. For
    `summac` an NLI model, by default `FacebookAI/roberta-large-mnli`. `bleurt` needs a regression
    model, and has no default."""
    layer: NonNegativeInt | None = None
    """For `bertscore`: the layer to compare. By default bert-score's choice, for the models that it
    lists."""
    rescale: bool | None = None
    """For `bertscore`: rescale with its English baseline, so that unrelated texts score about 0 and
    worse ones, such as an empty completion, below it. Off by default."""
    contradiction: bool | None = None
    """For `summac`: count what the source contradicts against a sentence. On by default. Without
    it, the score is entailment alone."""
    n: PositiveInt | None = None
    """For `repetition`: the words in an n-gram. 3 by default."""

    @model_validator(mode="before")
    @classmethod
    def _a_name_alone_is_an_entry(cls, entry: Any) -> Any:
        return {"metric": entry} if isinstance(entry, str) else entry

    @field_validator("metric")
    @classmethod
    def _is_known(cls, metric: str) -> str:
        if metric in METRICS:
            return metric
        # BLEU is no nearer to bleu than to any other name, letter by letter.
        spelling = {name.lower(): name for name in METRICS}.get(metric.lower(), metric.lower())
        raise ValueError(f"there is no metric {metric!r}. {suggest(spelling, METRICS)}".rstrip("."))

    @field_validator(*_OPTIONS)
    @classmethod
    def _is_read_by_the_metric(cls, value: Any, info: ValidationInfo) -> Any:
        metric = info.data.get("metric")  # absent if it was itself refused
        if value is None or metric is None or info.field_name in METRICS[metric].options:
            return value
        options = ", ".join(METRICS[metric].options) or "none"
        raise ValueError(f"is not an option of {metric}, which takes {options}. Remove the key")

    @model_validator(mode="after")
    def _has_its_model(self) -> Self:
        if self.metric == "bleurt" and self.model is None:
            raise ValueError(
                "bleurt needs `model`, the hub id or folder of a checkpoint that transformers "
                "loads, as in {metric: bleurt, model: Elron/bleurt-base-512}"
            )
        return self

    @property
    def source_column(self) -> str | None:
        return self.source or METRICS[self.metric].source

    @property
    def default_name(self) -> str:
        return self.metric

    @property
    def needs_references(self) -> bool:
        return METRICS[self.metric].needs_references

    @property
    def lower_is_better(self) -> bool:
        return METRICS[self.metric].lower_is_better

    @property
    def scores_each_sample(self) -> bool:
        return METRICS[self.metric].scores_each_sample
