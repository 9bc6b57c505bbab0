"""The report's figures, as SVG."""

import io
import warnings
from collections.abc import Sequence

import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from neurofed.results import RunResult
from neurofed.wording import figure as as_figure
from neurofed_common import scores
from neurofed_common.v1.run_pb2 import Round

# Okabe and Ito's palette, which readers with colour blindness can tell apart.
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00")
_INK, _GREY = "#1b2430", "#b6bec8"

_styled = mpl.rc_context(
    {
        "text.parse_math": False,  # a $ in a name is text
        "svg.fonttype": "none",
        "svg.hashsalt": "neurofed",
        "font.size": 9,
        "axes.titlesize": 10,
        "axes.titlelocation": "left",
        "axes.spines.top": False,
        "axes.spines.right": False,
        "legend.frameon": False,
    }
)


def _svg(figure: Figure) -> str:
    text = io.StringIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the browser draws the text, in fonts of its own
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return "<svg" + text.getvalue().partition("<svg")[2]


def _axis_label(label: str, result: RunResult) -> str:
    return f"Mean absolute error in {label}" + " (synthetic data)" * result.synthetic


@_styled
def learning_curves(label: str, result: RunResult, rounds: Sequence[Round]) -> str:
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    left, right = figure.subplots(1, 2, sharex=True, sharey=True)
    numbers, marker = [finished.number for finished in rounds], "o" if len(rounds) < 3 else None
    named = len(result.sites) <= len(_COLOURS)
    legend, peaks = {}, []
    for axes, title, parts, overall in (
        (left, "Training, at each site", [r.training for r in rounds], [scores.training_mae(r) for r in rounds]),
        (
            right,
            "Validation, of the averaged model",
            [r.validation for r in rounds],
            [scores.validation_mae(r) for r in rounds],
        ),
    ):
        for index, site in enumerate(result.sites):
            errors = [part[site].mae if site in part else np.nan for part in parts]
            (line,) = axes.plot(numbers, errors, color=_COLOURS[index] if named else _GREY, lw=1, marker=marker)
            legend[site if named else "Each site"] = line
            peaks += errors
        (legend["All sites"],) = axes.plot(numbers, np.array(overall, float), color=_INK, lw=2, marker=marker)
        axes.set(title=title, xlabel="Round")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.grid(axis="y", color="#e6e9ee")
    legend["Model kept"] = right.axvline(result.best_round, color=_INK, lw=1, ls=":")
    # A wild early round must not flatten the rest.
    top = min(float(np.nanmax(peaks)), 3 * float(np.nanpercentile(peaks, 85)))
    left.set(ylabel=_axis_label(label, result), ylim=(0, 1.05 * top or 1))
    figure.legend(list(legend.values()), list(legend), loc="outside lower center", ncols=min(len(legend), 5))
    return _svg(figure)


@_styled
def test_errors(label: str, result: RunResult) -> str:
    named = [*((name, site.test) for name, site in result.sites.items()), ("All sites", result.test)]
    rows = [(f"{name} (n = {test.n})", test) for name, test in named if test]
    figure = Figure(figsize=(9, 1 + 0.5 * len(rows)), layout="constrained")
    axes, places = figure.subplots(), np.arange(len(rows))
    for shift, colour, name, errors in (
        (-0.18, _COLOURS[0], "The model", [test.mae for _, test in rows]),
        (0.18, _GREY, "Guessing the training mean", [test.baseline_mae for _, test in rows]),
    ):
        bars = axes.barh(places + shift, errors, 0.34, color=colour, label=name)
        axes.bar_label(bars, [as_figure(error) for error in errors], padding=3)
    axes.set_yticks(places, [name for name, _ in rows])
    axes.invert_yaxis()
    axes.margins(x=0.08)
    axes.set_xlabel(_axis_label(label, result))
    figure.legend(loc="outside lower center", ncols=2)
    return _svg(figure)
