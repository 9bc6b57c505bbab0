"""Scans are decoded once, and then read from half-precision memory maps, some fifty times faster."""

import logging
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
from blake3 import blake3

from neurofed_common.files import empty_folder, replacing
from neurofed_common.plan import Input
from neurofed_node.anatomy.grid import METHOD, to_grid
from neurofed_node.anatomy.volume import UnusableScanError, read_volume
from neurofed_node.datasets.bids import Scan

log = logging.getLogger(__name__)

_MAX_THREADS = 8  # each holds several copies of a full-size scan


class VolumeCache:
    def __init__(self, folder: Path, grid: Input) -> None:
        self._grid = grid
        self._root = folder
        self.folder = folder / f"v{METHOD}-{grid.voxel_mm}mm-{'x'.join(map(str, grid.shape))}"
        self.folder.mkdir(parents=True, exist_ok=True)

    def _entry(self, scan: Scan) -> str:
        stamp = ""
        with suppress(OSError):  # reading the scan will say what is wrong
            status = scan.path.stat()
            stamp = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
        return blake3(f"{scan.path.name} {scan} {stamp}".encode(errors="replace")).hexdigest(16) + ".npy"

    def _ensure(self, scan: Scan) -> Path | None:
        path = self.folder / self._entry(scan)
        if not path.exists():
            try:
                tensor = to_grid(read_volume(scan.path), self._grid)
            except UnusableScanError as error:
                log.warning("Skipped %s: %s.", scan, error)
                return None
            with replacing(path) as draft, draft.open("wb") as file:
                np.save(file, tensor)
        return path

    def fill(self, scans: Sequence[Scan], threads: int, progress: Callable[[float], None]) -> dict[Scan, Path]:
        """Each usable scan's file in the cache. The others are logged."""
        paths = {}
        with ThreadPoolExecutor(min(threads, _MAX_THREADS)) as pool:
            for done, (scan, path) in enumerate(zip(scans, pool.map(self._ensure, scans), strict=True), start=1):
                if path:
                    paths[scan] = path
                progress(done / len(scans))
        return paths

    def forget_all_but(self, scans: Collection[Scan]) -> None:
        """Delete the copies, on every grid, of scans that have changed or left the dataset."""
        entries = [self._entry(scan) for scan in scans]
        for folder in self._root.iterdir():
            empty_folder(folder, keep=[folder / entry for entry in entries])
