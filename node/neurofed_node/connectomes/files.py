"""Finding a dataset's connectomes, by the names that XCP-D, giga_connectome and HALFpipe give them."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from neurofed_common.regions import ATLAS_NAME
from neurofed_node.anatomy.volume import UnusableScanError
from neurofed_node.connectomes.connectome import (
    Connectome,
    from_matrix,
    from_series,
    read_matrix,
    read_series,
    shows_fisher_z,
)
from neurofed_node.datasets import bids
from neurofed_node.datasets.bids import Scan
from neurofed_node.datasets.dataset import Dataset, unreadable
from neurofed_node.datasets.findings import Findings

_NAME = re.compile(r"_(timeseries|relmat|conmat|connectome)(\.dense)?\.(tsv|csv)$")
_CORRELATIONS = re.compile(r"(?i)(pearson)?(correlation|r)?|fisherz?|z")
_SAMPLE = 20  # files that show a dataset's convention


def atlas_of(path: Path) -> str:
    found = bids.entities(path)
    return found.get("atlas") or found.get("seg", "")


def is_series(path: Path) -> bool:
    return bids.suffix(path) == "timeseries"


def _measure(path: Path) -> str:
    found = bids.entities(path)
    return found.get("stat") or found.get("meas", "")


def _variant(path: Path) -> str:
    """What a name says of how the file was made."""
    return re.sub(r"(^sub|_ses|_run|_dir)-[^_]+", "", path.name)


def _one_session(paths: Sequence[Path], usual: Counter[str]) -> list[Path]:
    """Time series are preferred, so that every site uses one estimator; then the variant that most files are."""
    paths = list(filter(is_series, paths)) or paths
    most = max(usual[_variant(path)] for path in paths)
    first = bids.preferred([path for path in paths if usual[_variant(path)] == most], {})
    return [path for path in paths if path == first or (is_series(first) and _variant(path) == _variant(first))]


class ConnectomeFiles:
    def __init__(self, dataset: Dataset, structural: bool = False) -> None:
        self.dataset, self.structural = dataset, structural
        what = "structural connectome" if structural else "regional time series or connectome"
        self._found = dataset.files(["dwi"] if structural else ["func", "func/task-*"], self._is_wanted, what)
        self.by_atlas = defaultdict[str, dict[Scan, list[Path]]](dict)  # by its name without case
        self.names: dict[str, str] = {}
        task, usual = (
            self._task(),
            Counter(v for paths in self._found.values.values() for v in set(map(_variant, paths))),
        )
        for scan, paths in self._found.values.items():
            groups = defaultdict(list)
            for path in paths:
                if task is None or bids.entities(path).get("task") == task:
                    groups[atlas_of(path)].append(path)
            for name, group in groups.items():
                self.names[name.casefold()], self.by_atlas[name.casefold()][scan] = name, _one_session(group, usual)

    def _is_wanted(self, path: Path) -> bool:
        """A table of confounds names no atlas."""
        if not _NAME.search(path.name) or not re.fullmatch(ATLAS_NAME, atlas_of(path)):
            return False
        if is_series(path):
            return not self.structural and "confounds" not in bids.entities(path).get("desc", "")
        chosen = self.dataset.selection.keys() & {"stat", "meas"}
        other = re.search("(?i)partial|tangent|precision", path.name)
        return self.structural or bool(chosen or (_CORRELATIONS.fullmatch(_measure(path)) and not other))

    def _task(self) -> str | None:
        """Tasks are never mixed."""
        tasks = {bids.entities(path).get("task") for paths in self._found.values.values() for path in paths}
        if len(tasks) > 1 and "rest" not in tasks:
            listed = sorted(map(str, tasks))
            raise unreadable(
                f"{self.dataset.root} has the tasks {', '.join(listed)}. Choose one, as in --select task={listed[0]}."
            )
        return "rest" if len(tasks) > 1 else None

    def require_some(self) -> None:
        if not self.by_atlas:
            example = (
                "dwi/sub-01_atlas-A_relmat.tsv" if self.structural else "func/sub-01_task-rest_atlas-A_timeseries.tsv"
            )
            raise unreadable(
                f"{self.dataset.root} has no connectomes. Give the top of a BIDS folder, which holds sub-01/{example}. "
                "`neurofed import` makes one from other layouts."
            )

    def in_any_of(self, atlases: Sequence[str]) -> Findings[Sequence[Path]]:
        """Each session's files, in the first of these atlases that it has."""
        found = Findings[Sequence[Path]](skipped=dict(self._found.skipped))
        for scan in self._found.values:
            if paths := next(filter(None, (self.by_atlas.get(name, {}).get(scan) for name in atlases)), None):
                found.values[scan] = paths
            else:
                found.skipped[scan] = f"it has no connectome in {' or '.join(atlases)}"
        return found

    @cached_property
    def holds_fisher_z(self) -> bool:
        """One file cannot always show it: a weak connectome's z stays within ±1."""
        matrices = [paths[0] for scans in self.by_atlas.values() for paths in scans.values() if not is_series(paths[0])]
        for path in matrices[:: max(1, len(matrices) // _SAMPLE)]:
            with suppress(UnusableScanError):
                if _measure(path).casefold().startswith(("fisher", "z")) or shows_fisher_z(read_matrix(path)):
                    return True
        return False

    def read(self, paths: Sequence[Path]) -> Connectome:
        if is_series(paths[0]):
            return from_series(read_series(paths))
        return from_matrix(read_matrix(paths[0]), self.structural, not self.structural and self.holds_fisher_z)

    def regions(self, atlas: str) -> tuple[str, ...]:
        """The usual ones, among some of its files."""
        sessions, seen, failure = list(self.by_atlas[atlas].values()), Counter[tuple[str, ...]](), None
        for paths in sessions[:: max(1, len(sessions) // 5)]:
            try:
                seen[self.read(paths).regions] += 1
            except UnusableScanError as error:
                failure = error
        if not seen:
            raise unreadable(f"The {self.names[atlas]} connectomes in {self.dataset.root} cannot be read: {failure}.")
        return seen.most_common(1)[0][0]
