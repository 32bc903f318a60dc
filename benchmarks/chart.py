"""Speed and memory against TRL, as an SVG of bars."""

from collections.abc import Iterator
from html import escape
from typing import NamedTuple

from benchmarks.record import Row

# One palette on no background, since an image cannot know its page's theme. Each colour has a
# contrast of at least 3:1 with both white and near black.
INK, SPEED, MEMORY = "#737b85", "#2f81f7", "#1a9c78"

_WIDTH, _NAMES_END, _TOP, _PITCH = 720, 140, 32, 26
_BAR_HEIGHT, _LONGEST_BAR = 16, 220


class _Panel(NamedTuple):
    title: str
    left: int
    colour: str
    form: str


_SPEED = _Panel("Speed, as a multiple of TRL's", 150, SPEED, "{:.2f}x")
_MEMORY = _Panel("Peak memory, as a share of TRL's", 445, MEMORY, "{:.0%}")


def chart(rows: dict[str, Row]) -> str:
    """Of the rows that have a TRL side."""
    speeds = {name: row.speed for name, row in rows.items() if row.speed is not None}
    sizes = {name: row.memory for name, row in rows.items() if row.memory is not None}
    if not speeds:
        raise ValueError("no row has a TRL side to draw against")
    height = _TOP + _PITCH * len(speeds) + 22
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}" '
        f'viewBox="0 0 {_WIDTH} {height}" role="img" font-family="Helvetica, Arial, sans-serif" '
        f'font-size="14" fill="{INK}">',
        "<title>Speed and peak memory of onetrunk against TRL</title>",
        *(_text(_NAMES_END, _baseline(at), name, "end") for at, name in enumerate(speeds)),
        *_bars(_SPEED, list(speeds.values())),
        *_bars(_MEMORY, list(sizes.values())),
        "</svg>",
    ]
    return "\n".join(parts) + "\n"


def _bars(panel: _Panel, ratios: list[float]) -> Iterator[str]:
    unit = _LONGEST_BAR / max(1.0, *ratios)
    peer, bottom = panel.left + unit, _TOP + _PITCH * len(ratios)
    yield f'<text x="{panel.left}" y="16" font-weight="bold">{escape(panel.title, False)}</text>'
    for at, ratio in enumerate(ratios):
        yield (
            f'<rect x="{panel.left}" y="{_TOP + _PITCH * at}" width="{unit * ratio:.1f}" '
            f'height="{_BAR_HEIGHT}" rx="2" fill="{panel.colour}"/>'
        )
        end = panel.left + unit * ratio
        if end < peer < end + 48:  # the line would strike the label through
            end = peer
        yield _text(end + 6, _baseline(at), panel.form.format(ratio), "start")
    yield (
        f'<line x1="{peer:.1f}" x2="{peer:.1f}" y1="{_TOP - 6}" y2="{bottom}" stroke="{INK}" '
        'stroke-width="1.5" stroke-dasharray="4 3"/>'
    )
    yield _text(peer, bottom + 15, "TRL", "middle")


def _baseline(at: int) -> int:
    return _TOP + _PITCH * at + 13


def _text(x: float, y: int, words: str, anchor: str) -> str:
    return f'<text x="{x:.1f}" y="{y}" text-anchor="{anchor}">{escape(words)}</text>'
