"""Applying a trained model to a BIDS folder, on this machine."""

import logging
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from neurofed.defaults import StrPath
from neurofed.matching.matched import Matched
from neurofed.model import Model, model_file
from neurofed_common.errors import NeuroFedError
from neurofed_common.model_card import ModelCard
from neurofed_node import outputs, prediction_table
from neurofed_node.datasets.bids import Scan, parse_selection
from neurofed_node.datasets.dataset import Dataset
from neurofed_node.outputs import Floats
from neurofed_node.prediction_table import Cell

log = logging.getLogger(__name__)

_ENOUGH_FOR_A_MEAN = 5


class Prediction(NamedTuple):
    participant_id: str
    session_id: str | None
    # A number or a class, or with several labels one for each. None for a scan that cannot be used; the log says why.
    prediction: Cell | dict[str, Cell]


def _warn_of_shift(card: ModelCard, predicted: Sequence[Floats]) -> None:
    """Nothing here can tell an unusual cohort from an unfamiliar scanner, but its owner can."""
    for label, scale, values in zip(card.plan.labels, card.scales, predicted, strict=True):
        comparable = not label.classes and card.plan.training.standardise_labels and len(values) >= _ENOUGH_FOR_A_MEAN
        if comparable and abs(values.mean() - scale.offset) > scale.factor:
            log.warning(
                "The mean prediction of %s is %.3g, and the training people had %.3g ± %.3g. If these people are "
                "not so different, their scanner is: fine-tune the model here before you trust it.",
                *(label.name, values.mean(), scale.offset, scale.factor),
            )


def _require_replaceable(out: Path) -> None:
    if out.exists():
        with out.open("rb") as file:
            if not re.match(rb"$|participant_id\t(session_id\t)?prediction\b", file.readline(100).strip()):
                raise NeuroFedError(f"{out} exists, and is not a table of predictions. Give another --out.")
    out.parent.mkdir(parents=True, exist_ok=True)


def predict(
    run: StrPath,
    data: StrPath,
    *,
    out: StrPath | None = None,
    select: str = "",
    maps: Iterable[StrPath] = (),
    site: str | None = None,
) -> list[Prediction]:
    """A prediction for each scan in `data`, by the model in a run's folder, with that model's preprocessing.

    For a model with ComBat, `site` names the training site that the scans come from. Without it they are a new one.
    """
    dataset, matched = Dataset(Path(data), parse_selection(select)), Matched.load(model_file(run))
    model = matched or Model.load(run)
    if site and not model.card.plan.harmonise:
        raise NeuroFedError("--site is for a model that was trained with `harmonise`, and this was not. Leave it out.")
    if out is not None:
        _require_replaceable(Path(out))
    if model.card.synthetic:
        log.warning("This model was trained on synthetic data, so it says nothing about real brains.")
    found = model.outputs(dataset, maps, site) if isinstance(model, Model) else model.outputs(dataset, maps)
    labels = model.card.plan.labels
    found.log()
    if not found.values:
        raise NeuroFedError(f"None of the scans in {data} can be used. The warnings above say why.")

    everyone = sorted(found.values.keys() | found.skipped.keys(), key=str)
    predicted = outputs.predictions(np.stack(list(found.values.values())), labels, model.card.scales)
    _warn_of_shift(model.card, predicted)
    by_scan = {
        name: dict(zip(found.values, cells, strict=True))
        for name, cells in prediction_table.columns(labels, predicted).items()
    }
    if out is not None:
        table = {name: [cells.get(scan) for scan in everyone] for name, cells in by_scan.items()}
        prediction_table.write_table(Path(out), everyone, table)

    def of(scan: Scan) -> Cell | dict[str, Cell]:
        if len(labels) == 1 or scan not in found.values:
            return next(iter(by_scan.values())).get(scan)
        return {label.name: by_scan[f"prediction:{label.name}"][scan] for label in labels}

    return [Prediction(*scan, of(scan)) for scan in everyone]
