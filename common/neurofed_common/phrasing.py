"""Numbers as people read them."""

import math
from collections.abc import Iterable
from itertools import groupby

SYNTHETIC_NOTICE = "The data is synthetic: these figures show that the system works, and say nothing about real brains."


def figure(value: float | None, beside: float = 0) -> str:
    """Three significant digits, with no exponent. `beside` a larger figure, it has that one's decimals."""
    if value is None:
        return "n/a"
    return f"{value:.{max(0, 2 - math.floor(math.log10(max(abs(value), abs(beside)) or 1)))}f}"


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min {seconds} s" if minutes else f"{seconds} s"


def ratio(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.2f}"


def chance(p: float | None) -> str:
    return "n/a" if p is None else "< 0.001" if p < 0.001 else f"{p:.3f}" if p < 0.1 else f"{p:.2f}"


def spans(numbers: Iterable[int]) -> str:
    """Rising numbers, as in "1–3, 7"."""
    runs = ([number for _, number in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]))
    return ", ".join(f"{run[0]}–{run[-1]}" if run[1:] else str(run[0]) for run in runs)
