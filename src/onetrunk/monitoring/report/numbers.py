"""Numbers as they are read, and the axes that they lie on."""

import math
from typing import NamedTuple

_MARGIN = 0.06  # of an axis, beyond the data at each end
_MOST_INTERVALS = 6.5


def figure(value: float | None) -> str:
    if value is None or not math.isfinite(value):
        return "not finite"
    if 1000 <= abs(value) < 1e9:
        return f"{value:,.0f}"
    return _tidy(f"{value:z.4g}")


def signed(value: float) -> str:
    return "+" * (value > 0) + figure(value)


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.3g} s" if seconds >= 1 else f"{1000 * seconds:.1f} ms"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def size(count: float) -> str:
    return f"{count / 2**30:.2f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"


def _tidy(number: str) -> str:
    return number.replace("e-0", "e-").replace("e+0", "e").replace("e+", "e")


class Axis(NamedTuple):
    low: float  # the ends, as powers of ten if `is_log`
    high: float
    ticks: dict[float, str]
    is_log: bool = False

    def share(self, value: float) -> float:
        """Return how far along the axis a value lies, from 0 to 1."""
        return ((math.log10(value) if self.is_log else value) - self.low) / (self.high - self.low)


def step_axis(last: int) -> Axis:
    last = max(last, 1)
    stride = max(_stride(last), 1)
    return Axis(0, last, _ticks(0, last, stride))


def linear_axis(low: float, high: float) -> Axis:
    if high - low <= 1e-9 * abs(high) + 1e-30:  # a constant lies in the middle
        spread = abs(high) / 2 if abs(high) > 1e-30 else 1
        low, high = low - spread, high + spread
    margin = _MARGIN * (high - low)
    low, high = low - margin, high + margin
    return Axis(low, high, _ticks(low, high, _stride(high - low)))


def log_axis(low: float, high: float) -> Axis:
    low, high, *_ = linear_axis(math.log10(low), math.log10(high))
    powers = range(math.ceil(low), min(math.floor(high), 300) + 1, math.ceil((high - low) / 5))
    return Axis(low, high, {10.0**power: figure(10.0**power) for power in powers}, is_log=True)


def _stride(span: float) -> float:
    """Find the smallest round distance that makes at most `_MOST_INTERVALS`."""
    unit = 10.0 ** math.floor(math.log10(span / _MOST_INTERVALS))
    return unit * next((times for times in (1, 2, 5) if span <= _MOST_INTERVALS * unit * times), 10)


def _ticks(low: float, high: float, stride: float) -> dict[float, str]:
    values = [at * stride for at in range(math.ceil(low / stride), math.floor(high / stride) + 1)]
    return {value: _tick(value, stride, max(abs(low), abs(high))) for value in values}


def _tick(value: float, stride: float, largest: float) -> str:
    """Format a tick with just the digits that tell it from its neighbours."""
    place = math.floor(math.log10(stride) + 1e-9)
    if value == 0:
        return "0"
    if not 1e-3 <= largest < 1e9:
        digits = max(math.floor(math.log10(abs(value)) + 1e-9) - place, 0)
        return _tidy(f"{value:.{digits}e}")
    for unit, letter in ((1e6, "M"), (1e3, "k")):
        if largest >= 5 * unit and stride >= unit:
            return f"{value / unit:g}{letter}"
    return f"{value:,.{max(-place, 0)}f}"
