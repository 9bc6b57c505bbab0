"""A folder of preprocessed scans, as a BIDS derivative. `neurofed preprocess` and a node's own cache both are one."""

import glob
import json
import os
import shutil
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

from neurofed_common.errors import NeuroFedError
from neurofed_common.files import replacing, taking_turns
from neurofed_common.grid import Grid
from neurofed_node import machine
from neurofed_node.datasets.bids import Scan
from neurofed_node.datasets.dataset import DESCRIPTION_FILE, SYNTHETIC_KEYWORD, Dataset
from neurofed_node.datasets.labels import LabelTables
from neurofed_node.preprocessing import recipe, records
from neurofed_node.preprocessing.contact_sheet import SHEET_FILE, TABLE_FILE, write_contact_sheet
from neurofed_node.preprocessing.label_copies import copy_labels
from neurofed_node.preprocessing.recipe import Recipe
from neurofed_node.preprocessing.records import Origin, Record, preprocessed_file, record_file
from neurofed_node.preprocessing.session import preprocess_session

WORKER_BYTES = 3 * 2**30
_LOCK_FILE = ".lock"


class Derivative:
    """Several processes may fill one, each with people of its own."""

    def __init__(self, root: Path, source: Dataset, grid: Grid) -> None:
        self.root, self._source, self._recipe = root, source, Recipe.present(grid)
        self._name = str(source.description.get("Name") or source.root.resolve().name)
        root.mkdir(parents=True, exist_ok=True)
        self._require_own()
        with taking_turns(root / _LOCK_FILE):
            self._require_own()
            self._describe()
        (root / records.FOLDER).mkdir(exist_ok=True)

    def _require_own(self) -> None:
        if any(not entry.name.startswith(".") and entry.name != "lost+found" for entry in self.root.iterdir()):
            if not (earlier := Recipe.of(Dataset(self.root))):
                raise NeuroFedError(f"{self.root} holds other files. Give a new or empty folder for the output.")
            if earlier != self._recipe:
                raise NeuroFedError(
                    f"{self.root} was preprocessed another way ({earlier}) than this ({self._recipe}). "
                    "Give a new folder, or the same --voxel-mm and --shape."
                )

    def _describe(self) -> None:
        description = {
            "Name": f"{self._name}, preprocessed",
            "BIDSVersion": "1.10.0",
            "DatasetType": "derivative",
            "GeneratedBy": [
                {"Name": "NeuroFed", "Version": version("neurofed"), "Description": ", ".join(recipe.STEPS)}
            ],
            "DatasetLinks": {"raw": self._source.root.resolve().as_uri()},
            **{key: value for key, value in self._source.description.items() if key in ("License", "HowToAcknowledge")},
            **({"Keywords": [SYNTHETIC_KEYWORD]} if self._source.is_synthetic else {}),
            recipe.KEY: self._recipe.model_dump(),
        }
        with replacing(self.root / DESCRIPTION_FILE) as draft:
            draft.write_text(json.dumps(description, indent=2) + "\n")
        (self.root / ".bidsignore").write_text(f"{records.FOLDER}\n{SHEET_FILE}\n{TABLE_FILE}\n")

    def copy_labels(self, tables: LabelTables) -> None:
        """Of the people who are here, whichever job brought them."""
        with taking_turns(self.root / _LOCK_FILE):
            copy_labels(tables, {scan.person for scan in records.all_records(self.root)}, self.root)

    def update(
        self, t1ws: Mapping[Scan, Path], contrasts: Sequence[str], workers: int, progress: Callable[[int, int], None]
    ) -> dict[Scan, Record]:
        """Preprocess whichever of these sessions is new or has changed. `progress` hears how many of those are done."""
        finished, waiting = {}, {}
        for scan, t1w in t1ws.items():
            others = {contrast: self._source.beside(t1w, contrast) for contrast in contrasts if contrast != "T1w"}
            sources = {"T1w": t1w} | {contrast: path for contrast, path in others.items() if path}
            if record := self._current(scan, sources, others.keys() - sources.keys()):
                finished[scan] = record
            else:
                waiting[scan] = sources
        pool = ThreadPoolExecutor(max(1, min(workers, machine.memory_bytes() // WORKER_BYTES)))
        try:
            progress(0, len(waiting))
            jobs = [pool.submit(self._redo, scan, sources) for scan, sources in waiting.items()]
            for done, job in enumerate(as_completed(jobs), start=1):
                finished[job.result().scan] = job.result()
                progress(done, len(waiting))
        finally:
            pool.shutdown(cancel_futures=True)
            with taking_turns(self.root / _LOCK_FILE):
                write_contact_sheet(self.root, self._name, self._recipe)
        return {scan: finished[scan] for scan in t1ws}

    def _current(self, scan: Scan, sources: Mapping[str, Path], gone: Collection[str]) -> Record | None:
        """The session's record, if it still describes these files. A copy with new times is the same file."""
        record = Record.read(record_file(self.root, scan))
        if not record or sources.keys() - record.verdicts.keys() or record.verdicts.keys() & gone:
            return None
        verdicts = dict(record.verdicts)
        for contrast, path in sources.items():
            earlier = verdicts[contrast]
            origin = Origin.of(path, earlier.origin)
            lost = not earlier.failure and not preprocessed_file(self.root, scan, contrast).exists()
            if lost or (origin.name, origin.digest) != (earlier.origin.name, earlier.origin.digest):
                return None
            verdicts[contrast] = earlier.model_copy(update={"origin": origin})
        if verdicts != record.verdicts:
            record.model_copy(update={"verdicts": verdicts}).write(self.root)
        return record

    def _redo(self, scan: Scan, sources: Mapping[str, Path]) -> Record:
        forget(self.root, scan)
        record = preprocess_session(self.root, scan, sources, self._recipe.grid)
        record.write(self.root)
        return record


def forget(root: Path, scan: Scan) -> None:
    """Delete all that a derivative holds of one session."""
    if record := Record.read(record_file(root, scan)):
        record_file(root, scan).unlink()
        for contrast in record.verdicts:
            records.picture_file(root, scan, contrast).unlink(missing_ok=True)
    shutil.rmtree(scan.folder(root, "anat"), ignore_errors=True)
    with suppress(OSError):  # the person has other sessions
        os.removedirs(scan.folder(root, "anat").parent)


def forget_people(root: Path, people: Collection[str]) -> None:
    """From a node's own derivative, which has no label tables. Sessions that were left unfinished go too."""
    with taking_turns(root / _LOCK_FILE):
        for person in people:
            shutil.rmtree(root / person, ignore_errors=True)
            for file in root.glob(f"{records.FOLDER}/{glob.escape(person)}[._]*"):
                file.unlink()
        if made := Recipe.of(dataset := Dataset(root)):
            write_contact_sheet(root, str(dataset.description["Name"]).removesuffix(", preprocessed"), made)
