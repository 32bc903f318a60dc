"""A step's or an evaluation's figures as text, for the terminal and for log files."""

from collections.abc import Iterable, Iterator, Mapping

from onetrunk.core.types import Metrics

# The label and format of a step's figures, in the order in which they follow its rewards.
_OF_ROLLOUTS = {
    "unscored": ("unscored", ".0%"),
    "teacher_kl": ("teacher_kl", "z.3f"),
    "kl": ("kl", "z.3f"),
    "entropy": ("entropy", "z.2f"),
    "response_tokens": ("length", ".1f"),
    "turns": ("turns", ".1f"),
    "truncated": ("cut off", ".0%"),
    "tied_groups": ("tied", ".0%"),
}
_OF_EXAMPLES = ("loss", "accuracy", "margin")
_GAP = "  "


def list_step_figures(metrics: Metrics) -> list[str]:
    if "entropy" not in metrics:  # nothing was sampled
        return list_figures({name: metrics[name] for name in _OF_EXAMPLES if name in metrics})
    totals = [name for name in ("first_reward", "reward") if name in metrics]
    parts = [name for name in metrics if name.startswith("reward/")]
    return list_figures({name: metrics[name] for name in totals + parts}) + [
        f"{label} {metrics[name]:{form}}"
        for name, (label, form) in _OF_ROLLOUTS.items()
        if name in metrics
    ]


def list_figures(figures: Mapping[str, float]) -> list[str]:
    """Write each name with its value, but not a lone reward that only repeats the total."""
    texts = {name: f"{value:z.3f}" for name, value in figures.items()}
    parts = [name for name in texts if name.startswith("reward/")]
    if len(parts) == 1 and texts[parts[0]] == texts.get("reward"):
        del texts[parts[0]]
    return [f"{name} {text}" for name, text in texts.items()]


def fold(figures: Iterable[str], width: float) -> Iterator[str]:
    """Fill lines with whole figures. Lines after the first are indented."""
    line, *rest = figures
    for figure in rest:
        if line and len(line) + len(_GAP) + len(figure) > width:
            yield line
            line = ""
        line += _GAP + figure
    yield line
