"""The report's figures, as SVG."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from neurofed import statistics
from neurofed.record import Record
from neurofed.report.tables import EVERYONE, People
from neurofed.results import Figures, RunResult, Tested
from neurofed_common import phrasing, scores
from neurofed_common.arms import SUMMED
from neurofed_common.plan import Plan
from neurofed_common.plan_parts import Label
from neurofed_node.report.look import COLOURS, GREY, INK, WIDTH, styled, svg

_MAX_PANELS = 12
_STAGES = {
    "no_scan": "No scan",
    "filtered": "Outside the plan's conditions",
    "no_label": "No usable label",
    "unusable_scan": "Scan unreadable, or failed quality control",
}
_PARTS = {"train": "Training", "validation": "Validation", "test": "Test"}


def _marked(text: str, result: RunResult) -> str:
    return text + " (synthetic data)" * result.synthetic


def _panels(count: int, columns: int, height: float, **sharing: bool) -> tuple[Figure, list[Axes]]:
    columns = min(count, columns)
    figure = Figure(figsize=(WIDTH, 0.5 + height * (rows := math.ceil(count / columns))))
    panels = list(figure.subplots(rows, columns, squeeze=False, **sharing).flat)  # type: ignore[call-overload]
    for spare in panels[count:]:
        spare.remove()
    return figure, panels[:count]


@styled
def participant_flow(everyone: People, result: RunResult) -> str:
    figure = Figure(figsize=(WIDTH, 2.9))
    axes = figure.subplots()
    axes.set(xlim=(0, 1), ylim=(0, 1))
    axes.set_axis_off()

    def box(x: float, y: float, text: str, align: str = "center") -> None:
        frame = {"boxstyle": "round,pad=0.55", "fc": "white", "ec": INK, "lw": 0.8}
        axes.text(x, y, text, ha=align, va="center", ma=align, bbox=frame, linespacing=1.35)

    def total(*groups: Mapping[str, tuple[int, int]]) -> str:
        known, suppressed = np.sum([tally for group in groups for tally in group.values()], 0)
        return f"{'at least ' * bool(suppressed)}{known} people"

    for xs, ys in (
        ((0.3, 0.3), (0.92, 0.1)),
        ((0.3, 0.52), (0.66, 0.66)),
        ((0.1, 0.1, 0.5, 0.5), (0.1, 0.27, 0.27, 0.1)),
    ):
        axes.plot(xs, ys, color=INK, lw=0.8)
    box(0.3, 0.92, _marked(f"In the sites' folders: {total(everyone.excluded, everyone.parts)}", result))
    lines = [f"{_STAGES[stage]}: {tally}" for stage, tally in everyone.excluded.items() if any(tally)]
    box(0.52, 0.66, "\n".join(["Left out", *(lines or ["Nobody"])]), "left")
    box(0.3, 0.42, f"Included: {total(everyone.parts)}")
    for x, (part, tally) in zip((0.1, 0.3, 0.5), everyone.parts.items(), strict=True):
        box(x, 0.1, f"{_PARTS[part]}\n{tally}")
    return svg(figure)


@styled
def learning_curves(record: Record, result: RunResult) -> str:
    plan, rounds = record.plan, record.federated_rounds
    sites = (
        plan.training_sites
        if 1 < len(plan.training_sites) < _MAX_PANELS and not plan.privacy.secure_aggregation
        else ()
    )
    count = len(sites) + 1
    figure, panels = _panels(count, 2 if count in (2, 4) else 3, 2.4 if sites else 3, sharex=True, sharey=True)
    numbers, marker, peaks = [finished.number for finished in rounds], "o" if len(rounds) < 8 else None, []
    for axes, site in zip(panels, (None, *sites), strict=True):
        for name, colour, estimates in (
            ("Training", COLOURS[1], [scores.training_error(finished, site) for finished in rounds]),
            (
                "Validation",
                COLOURS[0],
                [scores.validation_error(finished, record.run.scales, site) for finished in rounds],
            ),
        ):
            means, variances = np.array([estimate or (np.nan, np.nan) for estimate in estimates]).T
            axes.plot(numbers, means, color=colour, lw=1.4, marker=marker, ms=3, label=name)
            axes.fill_between(
                numbers, *(means + sign * 1.96 * np.sqrt(variances) for sign in (-1, 1)), color=colour, alpha=0.18, lw=0
            )
            peaks += means.tolist()
        axes.axvline(result.best_round, color=INK, lw=1, ls=":", label="Model kept")
        axes.set_title(site or EVERYONE)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.grid(axis="y")
    for axes in panels[-(2 if count in (2, 4) else 3) :]:
        axes.set_xlabel("Round")
        axes.tick_params(labelbottom=True)
    peaks = peaks if np.isfinite(peaks).any() else [1]
    # A wild early round must not flatten the rest.
    panels[0].set_ylim(0, 1.15 * min(float(np.nanmax(peaks)), 3 * float(np.nanpercentile(peaks, 85))) or 1)
    figure.supylabel(
        _marked(f"Mean absolute error in {plan.label[0]}" if plan.measures_mae else "Loss", result), fontsize=9
    )
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    return svg(figure)


class _Row(NamedTuple):
    name: str
    figures: Figures
    stressed: bool


def _forest(axes: Axes, label: Label, rows: Sequence[_Row], result: RunResult) -> None:
    for place, (_, figures, stressed) in enumerate(rows):
        value, colour = figures.auc if label.classes else figures.mae, INK if stressed else COLOURS[0]
        if value is None:
            continue
        axes.plot(figures.mae_interval or (), [place] * len(figures.mae_interval or ()), color=colour, lw=1.4)
        axes.plot(value, place, "D" if stressed else "o", color=colour, ms=6)
        shown = phrasing.ratio(value) if label.classes else phrasing.figure(value)
        axes.annotate(shown, (value, place), (0, 6), textcoords="offset points", ha="center", fontsize=8)
    guesses = [0.5 if label.classes else row.figures.baseline_mae or 0 for row in rows]
    axes.plot(guesses, range(len(rows)), "|", color=GREY, ms=14, mew=2, label="Without the scan")
    axes.set_yticks(range(len(rows)), [row.name for row in rows])
    axes.set(ylim=(len(rows) - 0.5, -0.8), xlim=(0, 1.03 if label.classes else None))
    axes.set_xlabel(
        _marked(f"AUC for {label.name}" if label.classes else f"Mean absolute error in {label.name}", result)
    )
    axes.grid(axis="x")


def _forests(plan: Plan, places: Mapping[str, Tested], stressed: str, result: RunResult) -> str | None:
    by_label = {
        label: [
            _Row(f"{name} (n = {figures.auc_n or figures.n})", figures, name == stressed)
            for name, tested in places.items()
            if (figures := tested.labels[label.name])
        ]
        for label in plan.labels[:_MAX_PANELS]
    }
    if not (by_label := {label: rows for label, rows in by_label.items() if rows}):
        return None
    figure, panels = _panels(len(by_label), 2, 0.7 + 0.38 * max(map(len, by_label.values())))
    for axes, (label, rows) in zip(panels, by_label.items(), strict=True):
        _forest(axes, label, rows, result)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center")
    return svg(figure)


@styled
def test_results(plan: Plan, result: RunResult) -> str | None:
    sites = {name + ", held out" * site.held_out: site for name, site in result.sites.items()}
    return _forests(plan, {**sites, EVERYONE: result}, EVERYONE, result)


@styled
def comparisons(plan: Plan, result: RunResult) -> str | None:
    """Only the models that were tested on everyone."""
    others = {name: model for name, model in result.comparisons.items() if model.sites.keys() == result.sites.keys()}
    return _forests(plan, {"federated": result, **others}, "federated", result) if others else None


@styled
def bias(record: Record, result: RunResult) -> str | None:
    """Each site's least-squares line, over 1.5 deviations of its labels either way. No point leaves a site."""
    tests = {site: released.labels[0] for site, released in sorted(record.run.fits[0].tests.items())}
    if not record.plan.measures_mae or not (everyone := scores.pooled(tests.values())):
        return None
    tests.pop(SUMMED, None)
    label, named = record.plan.label[0], len(tests) <= len(COLOURS)
    figure, (left, right) = _panels(2, 2, 3.3)
    for index, (site, score) in enumerate([*tests.items(), (EVERYONE, everyone)]):
        if score.label_variance:
            reach, gap = 1.5 * math.sqrt(score.label_variance) * np.array([-1, 1]), statistics.gap(score)
            truth, gaps = score.label_mean + reach, gap.mean + reach * gap.covariance / score.label_variance
            colour, width = (INK, 2.2) if site == EVERYONE else (COLOURS[index] if named else GREY, 1.2)
            left.plot(truth, truth + gaps, color=colour, lw=width, label=site if named or site == EVERYONE else None)
            right.plot(truth, gaps, color=colour, lw=width)
    left.axline((everyone.label_mean,) * 2, slope=1, color=GREY, ls="--", lw=1, label="No bias")
    right.axhline(0, color=GREY, ls="--", lw=1)
    left.set(xlabel=_marked(f"True {label}", result), ylabel=f"Predicted {label}")
    right.set(xlabel=_marked(f"True {label}", result), ylabel="Predicted less true")
    figure.legend(loc="outside lower center", ncols=5)
    return svg(figure)
