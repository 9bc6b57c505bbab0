"""Applying a trained model to a BIDS folder, on this machine."""

import csv
import logging
import tempfile
from pathlib import Path
from typing import NamedTuple

from neurofed.defaults import StrPath
from neurofed.run_folder import MODEL_FILE
from neurofed_common.errors import NeuroFedError
from neurofed_common.files import replacing
from neurofed_common.plan import parse_plan
from neurofed_common.weights import load_weights
from neurofed_node.anatomy.cache import VolumeCache
from neurofed_node.datasets.bids import Scan, find_scans

log = logging.getLogger(__name__)

_HEADERS = (b"participant_id\tprediction", b"participant_id\tsession_id\tprediction")
_SCANS_AT_ONCE = 200  # bounds the temporary disk space


class Prediction(NamedTuple):
    participant_id: str
    session_id: str | None
    prediction: float | None  # None for a scan that cannot be used; the log says why


def _require_replaceable(out: Path) -> None:
    if out.exists():
        with out.open("rb") as file:
            if file.readline(100).strip() not in (b"", *_HEADERS):
                raise NeuroFedError(f"{out} exists, and is not a table of predictions. Give another --out.")
    out.parent.mkdir(parents=True, exist_ok=True)


def _write(out: Path, predictions: list[Prediction]) -> None:
    columns = [name for name in Prediction._fields if name != "session_id" or any(p.session_id for p in predictions)]
    with replacing(out) as draft, draft.open("w", encoding="utf-8", newline="") as file:
        table = csv.DictWriter(file, columns, extrasaction="ignore", delimiter="\t", lineterminator="\n")
        table.writeheader()
        for person, session, value in predictions:
            text = "n/a" if value is None else f"{value:.6g}"
            table.writerow({"participant_id": person, "session_id": session or "n/a", "prediction": text})


def predict(run: StrPath, data: StrPath, *, out: StrPath | None = None) -> list[Prediction]:
    """A prediction for each scan in `data`, in the label's units, from the model in a run's folder."""
    path = Path(run) if Path(run).is_file() else Path(run, MODEL_FILE)
    if not path.exists():
        raise NeuroFedError(f"{run} has no {MODEL_FILE}. Give the folder that `neurofed run` or `fetch` wrote.")
    weights, notes = load_weights(path)
    if "plan" not in notes:
        raise NeuroFedError(f"{path} is a checkpoint with no plan. Get the run's model with `neurofed fetch`.")
    plan = parse_plan(notes["plan"], f"The plan in {path}")
    scans = find_scans(Path(data), plan.input.modality)
    if out is not None:
        _require_replaceable(Path(out))
    if notes["synthetic"]:
        log.warning("This model was trained on synthetic data, so it says nothing about real brains.")

    import torch  # only now, so that a mistake above is reported at once

    from neurofed_node.training.predictor import Predictor

    predictor, values = Predictor(plan), dict[Scan, float]()
    predictor.load(weights)
    for first in range(0, len(scans), _SCANS_AT_ONCE):
        with tempfile.TemporaryDirectory(prefix="neurofed-") as folder:
            cache = VolumeCache(Path(folder), plan.input)
            if volumes := cache.fill(scans[first : first + _SCANS_AT_ONCE], torch.get_num_threads(), lambda _: None):
                outputs = predictor.predict(list(volumes.values()), lambda _: None)
                values.update(zip(volumes, (outputs * notes["label_sd"] + notes["label_mean"]).tolist(), strict=True))
        log.info("Read %d of %d scans.", min(first + _SCANS_AT_ONCE, len(scans)), len(scans))
    if not values:
        raise NeuroFedError(f"None of the scans in {data} can be used. The warnings above say why.")
    predictions = [Prediction(scan.person, scan.session, values.get(scan)) for scan in scans]
    if out is not None:
        _write(Path(out), predictions)
    return predictions
