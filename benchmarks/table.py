"""The rows as Markdown, with each figure beside its target."""

from benchmarks import markdown
from benchmarks.record import Row
from benchmarks.targets import SCALES, TARGETS, Figure, Verdict, verdicts

HEADER = markdown.header(
    [
        *("Workload", "`memory.limit`", "s/step", "GiB", "Peak GFLOP/s", "Share of peak"),
        *("TRL s/step", "TRL GiB", "Speed", "Memory"),
    ]
)


def line(name: str, row: Row) -> str:
    found = verdicts(name, row)

    def cell(figure: Figure, of: str = "") -> str:
        value, verdict = getattr(row, figure), found.get(figure)
        if value is None and verdict is None:
            return ""
        shown = "not measured" if value is None else SCALES[figure].form.format(value) + of
        if verdict is None:
            return shown
        is_missed = value is not None and not verdict.is_met
        return f"{shown} ({_bound(verdict)}{', **missed**' * is_missed})"

    sides = (("", row.theirs), ("leanest ", row.leanest))
    their_sizes = [f"{label}{side.peak_bytes / 2**30:.2f}" for label, side in sides if side]
    cells = [
        f"`{name}`",
        "" if row.workload.limit == "auto" else row.workload.limit,
        f"{row.ours.seconds:.1f}",
        cell("gib"),
        f"{row.rate / 1e9:.0f}",
        cell("share"),
        f"{row.theirs.seconds:.1f}" if row.theirs else "",
        "; ".join(their_sizes),
        "; ".join(filter(None, [cell("speed"), cell("sampling", " vLLM's sampling")])),
        "; ".join(filter(None, [cell("memory"), cell("lean_memory", " of leanest")])),
    ]
    return markdown.row(cells)


def summary(rows: dict[str, Row]) -> str:
    """How the rows were measured, and which targets they fall short of."""
    counts = sorted({len(row.ours.timed) for row in rows.values()})
    lines = [f"Medians of {' or '.join(map(str, counts))} steps."]
    lines += [f"Machine: {machine}." for machine in sorted({row.machine for row in rows.values()})]
    found = [(name, own) for name in rows for own in verdicts(name, rows[name]).values()]
    lines.append(f"Targets met: {sum(own.is_met for _, own in found)} of {len(found)}.")
    if absent := [name for name in TARGETS if name not in rows]:
        lines.append(f"Not run, so not judged: {', '.join(absent)}.")
    for name, verdict in found:
        if not verdict.is_met:
            value = "not measured" if verdict.value is None else f"{verdict.value:.4g}"
            title = SCALES[verdict.figure].title
            lines.append(f"- `{name}`, {title}: {value}, for a target of {verdict.target:g}")
    return "\n".join(lines)


def _bound(verdict: Verdict) -> str:
    scale = SCALES[verdict.figure]
    return f"{'≥' if scale.more_is_better else '≤'} {scale.form.format(verdict.target)}"
