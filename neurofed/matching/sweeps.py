"""Sweeps over the number of labelled people: their table, figure and report."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from pydantic import BaseModel

from neurofed.matching.command import Matchable
from neurofed.paired import p_of_pairs, stars
from neurofed.progress import counting
from neurofed.report.tables import as_csv
from neurofed.results import Ratio
from neurofed.run_folder import write_files
from neurofed_common.errors import NeuroFedError
from neurofed_node.matching.methods import CLASSICAL
from neurofed_node.matching.sweep import DEFAULT, MIN_QUERY, SIZES, Trial, sweep
from neurofed_node.report.look import COLOURS, GREY, INK, WIDTH, render, styled, svg
from neurofed_node.settings import LabelSource

FILES = ("result.json", "report.html", "draws.csv", "sweep.svg")
Trials = Mapping[tuple[str, str], Sequence[Trial]]  # by direction and label

_STYLES = {
    DEFAULT: (INK, "-"),
    **{name: (COLOURS[index], "-") for index, name in enumerate(("stacking", "multilayer", "basic", "fine-tuning"))},
    **{name: (GREY, dashes) for name, dashes in zip(CLASSICAL, ("-", "--", ":", "-."), strict=True)},
}


class Cell(BaseModel):
    """One K, in one direction, for one label. The figures are means over the draws."""

    direction: str
    label: str
    k: int
    r: dict[str, Ratio]
    cod: dict[str, Ratio]
    best_classical: str
    p: dict[str, float | None]  # of the default and of stacking, against that one
    null: bool  # no method explains even 1% of the variance


class SweepResult(BaseModel):
    format: int = 1
    synthetic: bool
    draws: int
    cells: list[Cell]


def run_sweeps(seen: Matchable, columns: Sequence[LabelSource], direction: str, draws: int, progress: bool) -> Trials:
    trials = {}
    for column in columns:
        labels = seen.labels(column)
        first = np.unique(labels.people, return_index=True)[1]  # one scan each, so that nobody is on both sides
        if len(first) < SIZES[0] + MIN_QUERY:
            raise NeuroFedError(
                f'Only {len(first)} people have "{column.name}", and a sweep needs {SIZES[0] + MIN_QUERY}.'
            )
        with counting(f"{column.name}: finished part", progress) as count:
            trials[direction, column.name] = sweep(seen.study, labels.rows[first], labels.values[first], draws, count)
    return trials


def _by_size(trials: Sequence[Trial]) -> dict[int, dict[str, list[Trial]]]:
    grouped = defaultdict[int, dict[str, list[Trial]]](dict)
    for trial in trials:
        grouped[trial.k].setdefault(trial.method, []).append(trial)
    return grouped


def _cell(direction: str, label: str, k: int, methods: Mapping[str, Sequence[Trial]]) -> Cell:
    rs = {name: [trial.r for trial in trials] for name, trials in methods.items()}
    cods = {name: float(np.mean([trial.cod for trial in trials])) for name, trials in methods.items()}
    best = max(CLASSICAL, key=lambda name: np.mean(rs[name]))
    return Cell(
        direction=direction,
        label=label,
        k=k,
        r={name: float(np.mean(values)) for name, values in rs.items()},
        cod=cods,
        best_classical=best,
        p={name: p_of_pairs(rs[name], rs[best]) for name in (DEFAULT, "stacking")},
        null=max(cods.values()) < 0.01,
    )


@styled
def _figure(result: SweepResult, trials: Trials) -> str:
    directions, labels = (list(dict.fromkeys(key[side] for key in trials)) for side in (0, 1))
    figure = Figure(figsize=(WIDTH, 0.9 + 2.6 * len(labels)))
    panels = figure.subplots(len(labels), len(directions), sharex=True, sharey="row", squeeze=False)
    for (direction, label), found in trials.items():
        axes, sizes = panels[labels.index(label), directions.index(direction)], _by_size(found)
        for name, (colour, dashes) in _STYLES.items():
            rs = np.array([[trial.r for trial in methods[name]] for methods in sizes.values()])
            reach, stressed = 1.96 * rs.std(1) / math.sqrt(rs.shape[1]), name == DEFAULT
            axes.errorbar(
                list(sizes),
                rs.mean(1),
                reach,
                color=colour,
                ls=dashes,
                lw=2 if stressed else 1,
                label=name,
                zorder=2 + stressed,
            )
        for cell in result.cells:
            if (cell.direction, cell.label) == (direction, label) and cell.r[DEFAULT] > cell.r[cell.best_classical]:
                axes.text(
                    cell.k, 0.99, stars(cell.p[DEFAULT]), ha="center", va="top", transform=axes.get_xaxis_transform()
                )
        axes.set(xscale="log", title=f"{label}, {direction}" + " (synthetic data)" * result.synthetic)
        axes.set_xticks(SIZES, list(map(str, SIZES)))
        axes.minorticks_off()
        axes.margins(y=0.12)
        axes.grid(axis="y")
    for axes in panels[-1]:
        axes.set_xlabel("Labelled people (K)")
    figure.supylabel("Pearson r in the other people", fontsize=9)
    figure.legend(*panels[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=5)
    return svg(figure)


def write_sweeps(folder: Path, trials: Trials, draws: int, synthetic: bool) -> SweepResult:
    cells = [_cell(*key, k, methods) for key, found in trials.items() for k, methods in _by_size(found).items()]
    drawing = _figure(result := SweepResult(synthetic=synthetic, draws=draws, cells=cells), trials)
    rows = [
        {"direction": key[0], "label": key[1], **trial._asdict()} for key, found in trials.items() for trial in found
    ]
    page = render(__package__, "sweep.html", synthetic=synthetic, result=result, drawing=drawing)
    write_files(
        folder, dict(zip(FILES, (result.model_dump_json(indent=2) + "\n", page, as_csv(rows), drawing), strict=True))
    )
    return result
