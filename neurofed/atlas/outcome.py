"""What the experiment found: medians, paired tests and box plots."""

import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from pydantic import BaseModel

from neurofed.paired import box, p_of_pairs, stars
from neurofed.report.tables import as_csv
from neurofed.results import Figures
from neurofed.run_folder import write_files
from neurofed_common.regions import MapNotes
from neurofed_node.report.look import COLOURS, GREY, INK, WIDTH, render, styled, svg

FILES = ("result.json", "report.html", "deals.csv", "box-plots.svg")
_MEASURES = {
    "pearson_r": "Pearson r",
    "mae": "Mean absolute error",
    "auc": "AUC",
    "balanced_accuracy": "Balanced accuracy",
}


class Trial(NamedTuple):
    target: str
    deal: int
    model: str
    figures: dict[str, float]  # at the test site. The first is the one that is tested

    @classmethod
    def of(cls, target: str, deal: int, model: str, test: Figures | None) -> Self:
        return cls(
            target, deal, model, {name: value for name in _MEASURES if (value := getattr(test, name, None)) is not None}
        )


def _series(trials: Sequence[Trial], measure: str) -> dict[str, dict[str, list[float]]]:
    """By target and by model, in the order of the deals."""
    series = defaultdict[str, dict[str, list[float]]](dict)
    for trial in trials:
        series[trial.target].setdefault(trial.model, []).append(trial.figures.get(measure, math.nan))
    return series


class Compared(BaseModel):
    medians: dict[str, float]
    p: float | None  # of the first figure, against the federated model's


class Outcome(BaseModel):
    format: int = 1
    label: str
    model: str
    method: str
    features: str
    people: int
    synthetic: bool
    deals: int
    targets: dict[str, dict[str, Compared]]  # by target, and then `federated`, `A alone` or `ceiling`

    @classmethod
    def of(cls, trials: Sequence[Trial], **facts: Any) -> Self:
        series = {name: _series(trials, name) for name in _MEASURES if any(name in trial.figures for trial in trials)}
        targets = {
            target: {
                model: Compared(
                    medians={
                        name: round(float(np.nanmedian(found[target][model])), 3) for name, found in series.items()
                    },
                    p=p_of_pairs(values, models["federated"]),
                )
                for model, values in models.items()
            }
            for target, models in next(iter(series.values()), {}).items()
        }
        return cls(targets=targets, deals=1 + max(trial.deal for trial in trials), **facts)

    @property
    def measures(self) -> dict[str, str]:
        return {name: _MEASURES[name] for models in self.targets.values() for name in models["federated"].medians}

    def p_against_every_site(self, target: str) -> float | None:
        """The largest, if the federated model's median is above them all."""
        models, first = self.targets[target], next(iter(self.measures))
        alone = [model for name, model in models.items() if name.endswith(" alone")]
        ahead = all(
            model.p is not None and model.medians[first] < models["federated"].medians[first] for model in alone
        )
        return max(model.p or 0 for model in alone) if ahead else None


@styled
def _box_plots(outcome: Outcome, trials: Sequence[Trial]) -> str:
    figure = Figure(figsize=(WIDTH, 5.8))
    alone = sorted({trial.model for trial in trials} - {"federated", "ceiling"})
    colours = {name: COLOURS[index % len(COLOURS)] for index, name in enumerate(alone)} | {
        "federated": INK,
        "ceiling": GREY,
    }
    for row, (measure, name) in enumerate(outcome.measures.items()):
        axes = figure.add_subplot(len(outcome.measures), 1, row + 1)
        for place, (target, models) in enumerate(_series(trials, measure).items()):
            ordered, step = [model for model in colours if model in models], 0.8 / len(models)
            for index, model in enumerate(ordered):
                box(axes, models[model], where := place - 0.4 + (index + 0.5) * step, 0.75 * step, colours[model])
                if model == "federated" and not row:
                    axes.text(
                        where,
                        np.nanmax(models[model]),
                        stars(outcome.p_against_every_site(target)),
                        ha="center",
                        va="bottom",
                    )
        axes.set_xticks(range(len(outcome.targets)), list(outcome.targets))
        axes.set(xlim=(-0.5, len(outcome.targets) - 0.5), ylabel=name + " (synthetic data)" * outcome.synthetic)
        axes.margins(y=0.1)
        axes.grid(axis="y")
        axes.set_xlabel("The test site's atlas" * bool(row))
    shown = [
        Patch(color=colour, label=name) for name, colour in colours.items() if any(t.model == name for t in trials)
    ]
    figure.legend(handles=shown, loc="outside lower center", ncols=6)
    return svg(figure)


def write_outcome(folder: Path, outcome: Outcome, trials: Sequence[Trial], maps: Sequence[MapNotes]) -> None:
    drawing = _box_plots(outcome, trials)
    rows = [{"target": trial.target, "deal": trial.deal, "model": trial.model, **trial.figures} for trial in trials]
    page = render(
        __package__, "experiment.html", synthetic=outcome.synthetic, outcome=outcome, drawing=drawing, maps=maps
    )
    write_files(
        folder, dict(zip(FILES, (outcome.model_dump_json(indent=2) + "\n", page, as_csv(rows), drawing), strict=True))
    )
