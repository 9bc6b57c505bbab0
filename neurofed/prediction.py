"""Applying a trained model to a BIDS folder, on this machine."""

import logging
import re
import tempfile
from collections.abc import Collection, Iterable, Sequence
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from neurofed.defaults import StrPath
from neurofed.site_cache import site_cache
from neurofed_common.allocator import keeping_freed_memory
from neurofed_common.errors import NeuroFedError
from neurofed_common.model_card import MODEL_FILE, ModelCard
from neurofed_common.plan import Connectomes
from neurofed_common.tensors import Tensors
from neurofed_common.weights import load_weights
from neurofed_node import machine, outputs, prediction_table
from neurofed_node.connectomes.atlas_map import AtlasMap
from neurofed_node.datasets.bids import Scan, parse_selection
from neurofed_node.datasets.dataset import Dataset
from neurofed_node.datasets.findings import Findings
from neurofed_node.inputs import Inputs
from neurofed_node.inputs.anatomy import Anatomy
from neurofed_node.inputs.cache import TensorCache
from neurofed_node.inputs.connectomes import MappedConnectomes
from neurofed_node.outputs import Floats
from neurofed_node.prediction_table import Cell
from neurofed_node.training.learner import build_learner

log = logging.getLogger(__name__)

_ENOUGH_FOR_A_MEAN = 5
_SCANS_AT_ONCE = 200  # bounds the temporary disk space


class Prediction(NamedTuple):
    participant_id: str
    session_id: str | None
    # A number or a class, or with several labels one for each. None for a scan that cannot be used; the log says why.
    prediction: Cell | dict[str, Cell]


class Model(NamedTuple):
    weights: Tensors
    card: ModelCard
    folder: Path

    @classmethod
    def load(cls, run: StrPath) -> "Model":
        path = Path(run) if Path(run).is_file() else Path(run, MODEL_FILE)
        if not path.exists():
            raise NeuroFedError(f"{run} has no {MODEL_FILE}. Give the folder that `neurofed run` or `fetch` wrote.")
        weights, notes = load_weights(path)
        return cls(weights, ModelCard.from_notes(notes, path), path.parent)

    def scans_in(self, dataset: Dataset, maps: Iterable[StrPath] = ()) -> Inputs:
        """Refuses scans that cannot be prepared as the model's own were. Maps to other atlases are passed over."""
        own, wanted = self.card.preprocessing, self.card.plan.input
        scans: Inputs
        if isinstance(wanted, Connectomes):
            beside = [path for name in wanted.maps if (path := self.folder / Path(name).name).exists()]
            loaded = [AtlasMap.load(Path(path)) for path in (*beside, *maps)]
            scans = MappedConnectomes(
                dataset,
                wanted,
                [m for m in loaded if m.notes.target.casefold() == wanted.atlas.casefold()],
                own.regions,
            )
        else:
            scans = Anatomy(
                dataset, wanted.model_copy(update={"preprocess": "mni" if own.registered else "none"}), own.detour
            )
        if scans.prepared != own:
            cure = "Give it the raw scans" if not scans.preprocesses else "Use the NeuroFed that trained it"
            raise NeuroFedError(
                f"The model's scans were {own}, and those in {dataset.root} would be {scans.prepared}. {cure}."
            )
        return scans

    def outputs(self, data: StrPath, scans: Inputs, wanted: Collection[Scan]) -> Findings[Floats]:
        found, waiting = Findings[Floats](), iter(wanted)
        learner = build_learner(self.card.plan, self.card.preprocessing)
        learner.start_from(self.weights, keep_head=True)
        while chunk := list(islice(waiting, _SCANS_AT_ONCE)):
            with ExitStack() as stack:
                folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="neurofed-")))
                stack.enter_context(keeping_freed_memory())
                # No copy of a scan is left behind, unless `local` keeps this dataset's already.
                store = kept if (kept := site_cache(data) / "preprocessed").exists() else folder / "preprocessed"
                tensors = scans.tensors(chunk, TensorCache(folder / "tensors"), store, machine.cores(), lambda _: None)
                rows = learner.predict(list(tensors.values.values()), lambda _: None) if tensors.values else np.empty(0)
            found.values |= zip(tensors.values, rows, strict=True)
            found.skipped |= tensors.skipped
            found.notes |= tensors.notes
            log.info("Read %d of %d scans.", len(found.values) + len(found.skipped), len(wanted))
        return found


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
    run: StrPath, data: StrPath, *, out: StrPath | None = None, select: str = "", maps: Iterable[StrPath] = ()
) -> list[Prediction]:
    """A prediction for each scan in `data`, by the model in a run's folder, with that model's preprocessing."""
    model = Model.load(run)
    scans, labels = model.scans_in(Dataset(Path(data), parse_selection(select)), maps), model.card.plan.labels
    if out is not None:
        _require_replaceable(Path(out))
    if model.card.synthetic:
        log.warning("This model was trained on synthetic data, so it says nothing about real brains.")
    found = model.outputs(data, scans, scans.found.values).after(scans.found)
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
