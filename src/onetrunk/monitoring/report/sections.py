"""Which charts the page has, and where each goes."""

from onetrunk.monitoring.report.charts import Chart, Kind, Scale, Series, against, by_step
from onetrunk.monitoring.report.curves import HELD_OUT, Curve
from onetrunk.monitoring.report.reading import LoggedRun

MEASURED, PLANNED = "peak_memory_bytes", "planned_memory_bytes"
PHASE = "seconds/"

# A figure's section, title and unit, in the order of the page. Others go by their logged names.
_KNOWN = {
    "reward": ("reward", "Reward", "mean weighted score"),
    "kl": ("reward", "KL from the reference", "nats a sequence"),
    "entropy": ("responses", "Entropy", "nats a token"),
    "response_tokens": ("responses", "Length", "tokens a response"),
    "truncated": ("responses", "Cut off", "share of responses"),
    "loss": ("losses", "Loss", ""),
    "policy_loss": ("losses", "Policy loss", ""),
    "value_loss": ("losses", "Value loss", ""),
    "accuracy": ("losses", "Accuracy", "share of pairs"),
    "margin": ("losses", "Margin", "chosen less rejected"),
    "seconds": ("cost", "Time a step", "seconds, without evaluation"),
    "tokens_per_second": ("cost", "Speed", "tokens a second"),
}
_MAY_EXPLODE = ("loss", "grad_norm", "perplexity")


def charts_by_section(runs: list[LoggedRun]) -> dict[str, list[Chart]]:
    trained = {name for run in runs for name in run.curves}
    logged = dict.fromkeys(name.removeprefix(HELD_OUT) for run in runs for name in run.curves)
    sections: dict[str, list[Chart]] = {}
    for name in dict.fromkeys([*(name for name in _KNOWN if name in logged), *logged]):
        if name in trained and (name in (MEASURED, PLANNED) or name.startswith(PHASE)):
            continue
        section, title, note = _KNOWN.get(name) or _placed(name, name in trained)
        series = _series(runs, {"training": name, "held-out": HELD_OUT + name})
        scale: Scale = "log if wide" if name.endswith(_MAY_EXPLODE) else "linear"
        sections.setdefault(section, []).append(by_step(name, title, note, series, scale))
    if trade := _reward_against_kl(runs):
        sections["reward"].insert(2, trade)
    if memory := _memory(runs):
        sections.setdefault("cost", []).append(memory)
    return sections


def _placed(name: str, is_from_training: bool) -> tuple[str, str, str]:
    if name.startswith("reward/"):
        return "reward", name, "unweighted"
    if name.endswith("_loss"):
        return "losses", name, ""
    return "other" if is_from_training else "evaluation", name, ""


def _series(runs: list[LoggedRun], names: dict[Kind, str]) -> list[Series]:
    return [
        Series(run, kind, run.curves[name])
        for kind, name in names.items()
        for run in runs
        if name in run.curves
    ]


def _reward_against_kl(runs: list[LoggedRun]) -> Chart | None:
    series = [
        own._replace(across=kl)
        for own in _series(runs, {"training": "reward", "held-out": f"{HELD_OUT}reward"})
        if (kl := own.run.curves.get("kl" if own.kind == "training" else f"{HELD_OUT}kl"))
    ]
    return against("reward against kl", "Reward against KL", "", "KL", series)


def _memory(runs: list[LoggedRun]) -> Chart | None:
    series = [
        own._replace(curve=Curve(own.curve.steps, own.curve.values / 2**30))
        for own in _series(runs, {"measured": MEASURED, "planned": PLANNED})
    ]
    return by_step("memory", "Peak memory", "GiB", series, "from zero") if series else None
