"""Preprocessing a BIDS folder into a derivative, on this machine and offline."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from neurofed.defaults import StrPath
from neurofed.progress import counting
from neurofed_common.allocator import keeping_freed_memory
from neurofed_common.errors import NeuroFedError
from neurofed_common.plan import parse_input
from neurofed_common.plan_parts import CONTRASTS
from neurofed_node import machine
from neurofed_node.datasets.bids import Scan, parse_selection
from neurofed_node.datasets.dataset import Dataset
from neurofed_node.datasets.findings import Excluded, Findings
from neurofed_node.datasets.ids import Ids
from neurofed_node.datasets.labels import LabelTables
from neurofed_node.preprocessing.contact_sheet import SHEET_FILE
from neurofed_node.preprocessing.derivative import Derivative
from neurofed_node.preprocessing.recipe import Recipe, registered_fingerprint
from neurofed_node.preprocessing.records import Origin, all_records

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Preprocessed:
    scans: int  # that passed, now or earlier
    excluded: list[Excluded]
    fingerprint: str
    contact_sheet: Path


def _people(dataset: Dataset, labels: Iterable[str]) -> set[str]:
    ids, people = Ids("sub-", dataset.people), set()
    for label in labels:
        if not (person := ids.match(label, "--participant-label")):
            raise NeuroFedError(f'{dataset.root} has no participant "{label}". Give the name of a sub- folder.')
        people.add(person)
    return people


def _require_same_source(out: Path, dataset: Dataset, t1ws: Mapping[Scan, Path]) -> None:
    """Another dataset's sub-01 is another person. One that has moved shows it by a scan that is the same."""
    earlier = all_records(out)
    if not earlier or Dataset(out).description.get("DatasetLinks") == {"raw": dataset.root.resolve().as_uri()}:
        return
    origins = ((t1ws[scan], record.verdicts["T1w"].origin) for scan, record in earlier.items() if scan in t1ws)
    if not any(origin.digest and Origin.of(path).digest == origin.digest for path, origin in origins):
        raise NeuroFedError(f"{out} was made from another dataset than {dataset.root}. Give each its own folder.")


def preprocess(
    data: StrPath,
    out: StrPath,
    *,
    participant_label: str | Iterable[str] = (),
    voxel_mm: float | None = None,
    shape: tuple[int, int, int] | None = None,
    select: str = "",
    workers: int | None = None,
    progress: bool = True,
) -> Preprocessed:
    """Bring each T1w in `data` to MNI152, with any FLAIR and T2w, and write them to `out` with the labels.

    Scans that are there already, and have not changed, are left as they are.
    """
    given = {"voxel_mm": voxel_mm, "shape": shape}
    grid = parse_input({"modality": "T1w"} | {key: value for key, value in given.items() if value is not None}).grid
    dataset, out = Dataset(Path(data), parse_selection(select)), Path(out)
    if Recipe.of(dataset):
        raise NeuroFedError(f"{dataset.root} is preprocessed already. Give it to a node as it is.")
    found = dataset.anatomy("T1w")
    labels = participant_label.replace(",", " ").split() if isinstance(participant_label, str) else participant_label
    people = _people(dataset, labels) or set(dataset.people)

    tables = LabelTables(dataset.label_root, found.values)
    _require_same_source(out, dataset, found.values)
    derivative = Derivative(out, dataset, grid)
    t1ws = {scan: path for scan, path in found.values.items() if scan.person in people}
    with counting("Preprocessed", progress) as count, keeping_freed_memory():
        try:
            records = derivative.update(t1ws, CONTRASTS, workers or machine.cores(), count)
        finally:
            derivative.copy_labels(tables)
    if tables.sources:
        log.info("Every column of the label tables was copied, for the people in %s.", out)

    outcome = Findings[Scan](skipped={scan: why for scan, why in found.skipped.items() if scan.person in people})
    for scan, record in records.items():
        if failure := record.failure():
            outcome.skipped[scan] = failure
        else:
            outcome.values[scan] = scan
            for note in (found.notes.get(scan), record.verdicts["T1w"].note, record.failure(CONTRASTS)):
                outcome.note(scan, note)
    outcome.log()
    if gone := all_records(out).keys() - found.values.keys():
        log.warning("%s also holds scans that the source no longer has: %s.", out, ", ".join(sorted(map(str, gone))))
    if not outcome.values:
        raise NeuroFedError(f"No scan passed. The lines above say why, and so does {out / SHEET_FILE}.")
    return Preprocessed(len(outcome.values), outcome.excluded, registered_fingerprint(), out / SHEET_FILE)
