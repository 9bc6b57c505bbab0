"""Scans are decoded once, and then read from half-precision memory maps, some fifty times faster."""

import shutil
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from blake3 import blake3
from numpy.typing import NDArray

from neurofed_common.files import replacing, stamp
from neurofed_node.anatomy.volume import UnusableScanError
from neurofed_node.datasets.bids import Scan
from neurofed_node.datasets.findings import Findings

Progress = Callable[[float], None]
Decode = Callable[[Sequence[Path]], tuple[NDArray[np.float16], str | None]]  # a scan's files, to its tensor and a note

MAX_THREADS = 8  # each holds several copies of a full-size scan


def _name(*parts: object) -> str:
    return blake3(" ".join(map(str, parts)).encode(errors="replace")).hexdigest(8)


class TensorCache:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        folder.mkdir(parents=True, exist_ok=True)

    def _folder_of(self, scan: Scan) -> Path:
        return self._folder / f"{_name(scan.person)}-{_name(scan)}"

    def fill(
        self, files: Mapping[Scan, Sequence[Path]], method: str, decode: Decode, threads: int, progress: Progress
    ) -> Findings[Path]:
        """Each usable scan's file in the cache. `method` names all that `decode` depends on, beside the files."""
        found = Findings[Path]()

        def ensure(scan: Scan) -> Path | UnusableScanError:
            folder, kind = self._folder_of(scan), _name(method)
            path = folder / f"{kind}-{_name(*(f'{file.name} {stamp(file)}' for file in files[scan]))}.npy"
            if path.exists():
                return path
            for stale in folder.glob(f"{kind}-*"):
                stale.unlink()
            try:
                tensor, note = decode(files[scan])
            except UnusableScanError as error:
                return error
            found.note(scan, note)
            folder.mkdir(exist_ok=True)
            with replacing(path) as draft:
                np.save(draft, tensor)
            return path

        with ThreadPoolExecutor(min(threads, MAX_THREADS)) as pool:
            for done, (scan, outcome) in enumerate(zip(files, pool.map(ensure, files), strict=True), start=1):
                if isinstance(outcome, Path):
                    found.values[scan] = outcome
                else:
                    found.skipped[scan] = str(outcome)
                progress(done / len(files))
        return found

    def forget_all_but(self, scans: Collection[Scan]) -> None:
        """Delete the copies, on every grid, of scans that have left the dataset."""
        for folder in set(self._folder.iterdir()) - set(map(self._folder_of, scans)):
            shutil.rmtree(folder)

    def forget(self, people: Collection[str]) -> None:
        for person in people:
            for folder in self._folder.glob(f"{_name(person)}-*"):
                shutil.rmtree(folder)
