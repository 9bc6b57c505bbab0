"""What only the site may see of a run: each test person's prediction, and who was left out."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from neurofed_common.files import replacing
from neurofed_common.plan import Plan
from neurofed_common.plan_parts import Label
from neurofed_node.datasets.bids import Scan
from neurofed_node.datasets.cohort import Cohort, column_of, people_in
from neurofed_node.outputs import Floats
from neurofed_node.prediction_table import Cell, columns, write_table
from neurofed_node.report.look import COLOURS, GREY, WIDTH, render, styled, svg

_LABELS_DRAWN = 8


def scatter(left: Axes, right: Axes, label: Label, truth: Floats, predicted: Floats) -> None:
    ends = min(truth.min(), predicted.min()), max(truth.max(), predicted.max())
    left.plot(ends, ends, color=GREY, ls="--", lw=1)
    left.set(xlabel=f"True {label.name}", ylabel=f"Predicted {label.name}", aspect="equal")
    right.axhline(0, color=GREY, ls="--", lw=1)
    right.set(xlabel=f"True {label.name}", ylabel="Predicted less true", title="Bias")
    for axes, values in ((left, predicted), (right, predicted - truth)):
        axes.scatter(truth, values, s=22, color=COLOURS[0], alpha=0.75, lw=0)
        if np.ptp(truth):
            axes.plot(
                np.sort(truth), np.polyval(np.polyfit(truth, values, 1), np.sort(truth)), color=COLOURS[5], lw=1.2
            )
    r = f", r = {np.corrcoef(truth, predicted)[0, 1]:.2f}" if np.ptp(truth) and np.ptp(predicted) else ""
    left.set_title(f"MAE = {np.abs(predicted - truth).mean():.3g}{r}, n = {len(truth)}")


def _classes(left: Axes, right: Axes, label: Label, truth: Floats, predicted: Floats) -> None:
    names, places = label.class_names, np.arange(len(label.classes))
    confusion = np.array([np.bincount(predicted[truth == c].argmax(1), minlength=len(names)) for c in places])
    left.pcolormesh(places, places, confusion, cmap="Blues", vmin=0, vmax=1.6 * confusion.max())
    for (row, column), count in np.ndenumerate(confusion):
        left.text(column, row, str(count), ha="center", va="center")
    left.set(
        xticks=places, yticks=places, xticklabels=names, yticklabels=names, aspect="equal", title=f"n = {len(truth)}"
    )
    left.set(xlabel=f"Predicted {label.name}", ylabel=f"True {label.name}", ylim=(len(names) - 0.5, -0.5))
    right.plot((0, 1), (0, 1), color=GREY, ls="--", lw=1)
    for index in places[len(names) == 2 :]:
        member = np.r_[False, truth[np.argsort(-predicted[:, index])] == index]
        if 0 < member.sum() < len(truth):
            wrong = np.cumsum(~member) - 1
            right.plot(
                wrong / wrong[-1],
                member.cumsum() / member.sum(),
                color=COLOURS[index % len(COLOURS)],
                label=names[index],
            )
            right.legend()
    right.set(xlabel="False positive rate", ylabel="True positive rate", aspect="equal", title="ROC")


@styled
def _figure(label: Label, truth: Floats, predicted: Floats) -> str:
    figure, known = Figure(figsize=(WIDTH, 3.9)), np.isfinite(truth)
    left, right = figure.subplots(1, 2)
    (_classes if label.classes else scatter)(left, right, label, truth[known], predicted[known])
    return svg(figure)


def write_site_report(
    folder: Path, run_id: str, plan: Plan, cohort: Cohort, by_arm: Mapping[str, Sequence[Floats]]
) -> None:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    examples, table, figures = cohort.part("test"), dict[str, list[Cell]](), {}
    for index, label in enumerate(plan.labels):
        truth = [example.labels[index] for example in examples]
        table[label.name] = [label.class_names[int(v)] if label.classes and v is not None else v for v in truth]
        if index < _LABELS_DRAWN and any(value is not None for value in truth):
            figures[f"label-{index + 1}.svg"] = _figure(label, column_of(examples, index), by_arm["federated"][index])
    for name, predicted in by_arm.items():
        table |= columns(plan.labels, predicted, "prediction" if name == "federated" else f"prediction ({name})")
    write_table(folder / "predictions.tsv", [Scan(example.person, example.session) for example in examples], table)
    page = render(
        __package__,
        "site_report.html",
        synthetic=cohort.synthetic,
        run=run_id,
        plan=plan,
        cohort=cohort,
        sizes={
            part: (people_in(cohort.part(part)), len(cohort.part(part))) for part in ("train", "validation", "test")
        },
        figures=figures.values(),
        examples=examples,
        table=table,
    )
    for name, text in (figures | {"report.html": page}).items():
        with replacing(folder / name, sync=False) as draft:
            draft.write_text(text, encoding="utf-8")
