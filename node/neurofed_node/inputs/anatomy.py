"""Structural scans as a plan wants them: from a derivative, preprocessed here, or as they are."""

import logging
import shutil
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from neurofed_common.errors import SiteError
from neurofed_common.files import stamp, taking_turns
from neurofed_common.grid import Grid
from neurofed_common.plan_parts import Input
from neurofed_common.preprocessing import Prepared
from neurofed_common.v1.task_pb2 import FAILURE_GRID_TOO_COARSE
from neurofed_node import machine
from neurofed_node.anatomy import grid as grids
from neurofed_node.anatomy.volume import UnusableScanError, glance_at, read_volume
from neurofed_node.datasets.bids import Scan
from neurofed_node.datasets.dataset import Dataset, space_of
from neurofed_node.datasets.findings import Findings, Value
from neurofed_node.inputs.cache import MAX_THREADS, Progress, TensorCache
from neurofed_node.preprocessing.recipe import Recipe, first_grid, registered_fingerprint, unprocessed_fingerprint
from neurofed_node.preprocessing.records import Record, all_records, preprocessed_file

log = logging.getLogger(__name__)

_LOG_EVERY = 20  # scans
_WHOLE_BYTES = 32 * 2**20  # `check` decodes a dataset up to this size unasked


class Anatomy:
    def __init__(self, dataset: Dataset, wanted: Input, detour: Grid | None = None) -> None:
        """`detour` is the grid that a model's own training scans were stored on, if that was an unusual one."""
        self._dataset, self._wanted, self._recipe = dataset, wanted, Recipe.of(dataset)
        self._registered = bool(self._recipe) or wanted.preprocess == "mni"
        self.found = dataset.anatomy("T1w" if self._registered else wanted.modality[0])
        if self._recipe:
            self.found = _passed(all_records(dataset.root), self.found, wanted.modality)
        usual = first_grid(wanted.grid)
        self._stored = self._recipe.grid if self._recipe else usual
        if self._registered and self._stored.voxel_mm > wanted.voxel_mm:
            raise SiteError(
                FAILURE_GRID_TOO_COARSE,
                f"{dataset.root} holds {self._stored}, which lack the detail of the plan's {wanted.grid}. "
                "Use the raw scans, or preprocess them again on the default grid.",
            )
        self._detour = detour if self._stored == usual else None if self._stored == wanted.grid else self._stored

    @property
    def preprocesses(self) -> bool:
        """Whether the scans are raw, and will be preprocessed here."""
        return self._registered and not self._recipe

    @property
    def prepared(self) -> Prepared:
        if not self._registered:
            return Prepared(fingerprint=unprocessed_fingerprint(self._space))
        fingerprint = self._recipe.fingerprint if self._recipe else registered_fingerprint()
        return Prepared(fingerprint=fingerprint, registered=True, detour=self._detour)

    @property
    def _space(self) -> str:
        return space_of(next(iter(self.found.values.values())))

    def _files(self, scans: Collection[Scan]) -> Findings[Sequence[Path]]:
        """Each scan's file of each contrast."""
        found = Findings[Sequence[Path]]()
        for scan in scans:
            first = self.found.values[scan]
            paths = {
                name: first if f"_{name}.nii" in first.name else self._dataset.beside(first, name)
                for name in self._wanted.modality
            }
            if missing := [name for name, path in paths.items() if not path]:
                found.skipped[scan] = f"it has no {missing[0]} scan"
            else:
                found.values[scan] = list(filter(None, paths.values()))
        return found

    def inspect(
        self, scans: Collection[Scan], store: Path | None, thorough: bool
    ) -> tuple[Findings[Sequence[Path]], bool]:
        """What can be known without preprocessing, and whether every voxel was read. `store` may hold verdicts."""
        files = self._files(scans)
        sizes = (path.stat().st_size for paths in files.values.values() for path in paths if path.exists())
        thorough = thorough or sum(sizes) <= _WHOLE_BYTES

        def look(scan: Scan) -> tuple[str | None, str | None]:
            try:
                notes = [read_volume(path).note if thorough else glance_at(path) for path in files.values[scan]]  # type: ignore[func-returns-value]
            except UnusableScanError as error:
                return str(error), None
            return None, notes[0]

        found = Findings[Sequence[Path]]()
        with ThreadPoolExecutor(min(MAX_THREADS, machine.cores()) if thorough else 1) as pool:
            for scan, (failure, note) in zip(files.values, pool.map(look, files.values), strict=True):
                if failure:
                    found.skipped[scan] = failure
                else:
                    found.values[scan] = files.values[scan]
                    found.note(scan, note)
        if store and self.preprocesses:
            records = {
                scan: record
                for scan, record in all_records(self._own_folder(store)).items()
                if scan in found.values and record.verdicts["T1w"].origin.stamp == stamp(self.found.values[scan])
            }
            found = _passed(records, found, self._wanted.modality)
        return found.after(files), thorough

    def tensors(
        self, scans: Collection[Scan], cache: TensorCache, store: Path, threads: int, progress: Progress
    ) -> Findings[Path]:
        """Raw scans are preprocessed into `store`, once."""
        files = self._files(scans)
        if self.preprocesses:
            files = self._preprocess(files, store, threads, progress)
        route = [self._stored, *filter(None, [self._detour]), self._wanted.grid]
        decode = partial(_from_derivative, route) if self._registered else partial(_as_it_is, self._wanted.grid)
        method = f"{self.prepared.fingerprint} {route} {self._wanted.modality}"
        return cache.fill(files.values, method, decode, threads, progress).after(files)

    def forget_others(self, store: Path) -> None:
        """Delete from `store` whoever has left the dataset, and whatever an earlier release made another way."""
        from neurofed_node.preprocessing.derivative import forget

        for folder in store.glob("*mm-*"):
            if not folder.name.endswith(registered_fingerprint()):
                shutil.rmtree(folder)
            for scan in all_records(folder).keys() - self.found.values.keys():
                forget(folder, scan)

    def _own_folder(self, store: Path) -> Path:
        voxel_mm, shape = self._stored
        return store / f"{voxel_mm:g}mm-{'x'.join(map(str, shape))}-{registered_fingerprint()}"

    def _preprocess(
        self, files: Findings[Sequence[Path]], store: Path, threads: int, progress: Progress
    ) -> Findings[Sequence[Path]]:
        from neurofed_node.preprocessing.derivative import Derivative

        folder, contrasts = self._own_folder(store), self._wanted.modality

        def report(done: int, total: int) -> None:
            if total and (done == total or done % _LOG_EVERY == 0):
                log.warning("Preprocessed %d of %d new scans.", done, total)
            progress(done / (total or 1))

        store.mkdir(mode=0o700, parents=True, exist_ok=True)
        with taking_turns(store / ".lock"):  # two local federations may share it
            t1ws = {scan: self.found.values[scan] for scan in files.values}
            records = Derivative(folder, self._dataset, self._stored).update(t1ws, contrasts, threads, report)
        paths = {scan: [preprocessed_file(folder, scan, name) for name in contrasts] for scan in records}
        return _passed(records, Findings[Sequence[Path]](dict(paths)).after(files), contrasts)


def _passed(records: Mapping[Scan, Record], found: Findings[Value], contrasts: Sequence[str]) -> Findings[Value]:
    """With what quality control had to say."""
    passed = Findings(dict(found.values), dict(found.skipped), dict(found.notes))
    for scan, record in records.items():
        if failure := record.failure(contrasts):
            passed.values.pop(scan, None)
            passed.skipped.pop(Scan(scan.person), None)
            passed.skipped[scan] = failure
        elif scan in passed.values:
            passed.note(scan, record.verdicts["T1w"].note)
    return passed


def _from_derivative(route: Sequence[Grid], paths: Sequence[Path]) -> tuple[NDArray[np.float16], None]:
    channels = []
    for path in paths:
        data = read_volume(path).data
        if data.shape != route[0].shape:
            raise UnusableScanError(f"{path.name} is not on its dataset's grid, so something else has changed it")
        for source, target in pairwise(route):
            data = np.round(grids.coarsen(data, source, target))  # as if it had been stored on each
        channels.append(grids.z_scored(data))
    return np.stack(channels), None


def _as_it_is(grid: Grid, paths: Sequence[Path]) -> tuple[NDArray[np.float16], str | None]:
    """The head goes in the middle, unless the scan is in MNI space, where people's voxels correspond already."""
    volumes = [read_volume(path) for path in paths]
    place = grids.affine_of(grid) if space_of(paths[0]).startswith("MNI") else grids.centred(volumes[0], grid)
    return np.stack([grids.z_scored(grids.resample(volume, place, grid)) for volume in volumes]), volumes[0].note
