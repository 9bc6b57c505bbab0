"""Comparing methods over repeated draws, each of which tries them all."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from scipy import stats

from neurofed_node.report.look import INK


def p_of_pairs(ones: Sequence[float], others: Sequence[float]) -> float | None:
    """Wilcoxon's two-sided signed-rank test, over the draws in which both have a figure."""
    differences = np.array(ones, float) - np.array(others, float)
    differences = differences[np.isfinite(differences) & (differences != 0)]
    return float(f"{stats.wilcoxon(differences).pvalue:.2g}") if len(differences) > 1 else None


def stars(p: float | None) -> str:
    return "" if p is None else "*" * sum(p < level for level in (0.05, 0.01, 0.001))


def box(axes: Axes, values: Sequence[float], place: float, width: float, colour: str) -> None:
    axes.boxplot(
        [value for value in values if np.isfinite(value)],
        positions=[place],
        widths=width,
        patch_artist=True,
        manage_ticks=False,
        showcaps=False,
        boxprops={"facecolor": colour, "lw": 0},
        medianprops={"color": "white" if colour == INK else INK, "lw": 1.2},
        whiskerprops={"color": colour},
        flierprops={"marker": ".", "ms": 3, "mec": "none", "mfc": colour},
    )
