"""One person's connectome, in one convention whatever the file's."""

import logging
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from neurofed_common.regions import RegionError, align, codes
from neurofed_node.anatomy.volume import UnusableScanError
from neurofed_node.connectomes.tables import Matrix, Table, read_table, require_size

log = logging.getLogger(__name__)

_MIN_TIME_POINTS = 10
_MAX_MISSING_SHARE = 1 / 3
_LARGEST_Z = 20  # of a Fisher z: tanh is 1 long before
_SLACK = 2e-3  # for the rounding of a printed table


class Connectome(NamedTuple):
    """Pearson's r with a unit diagonal, or a structural one's weights with none. A missing region has no edges."""

    matrix: Matrix
    regions: tuple[str, ...]
    present: NDArray[np.bool_]
    structural: bool = False

    def on(self, wanted: Sequence[int]) -> "Connectome":
        """With the regions that have these codes, in this order."""
        try:
            places = align(codes(self.regions), wanted)
        except RegionError as error:
            raise UnusableScanError(str(error)) from None
        order = np.array([place or 0 for place in places])
        present = self.present[order] & [place is not None for place in places]
        if 1 - present.mean() > _MAX_MISSING_SHARE:
            raise UnusableScanError(f"{(~present).sum()} of its {len(present)} regions are constant or missing")
        regions = tuple(self.regions[place] if place is not None else "" for place in places)
        return _tidy(Connectome(self.matrix[np.ix_(order, order)], regions, present, self.structural))

    @property
    def note(self) -> str | None:
        missing = int((~self.present).sum())
        return f"{missing} of its {len(self.present)} regions are constant or missing" if missing else None


def _tidy(connectome: Connectome) -> Connectome:
    matrix = np.where(np.outer(connectome.present, connectome.present), np.nan_to_num(connectome.matrix), 0)
    np.fill_diagonal(matrix, not connectome.structural)
    return connectome._replace(matrix=matrix.astype(np.float32))


def standardised(series: Matrix) -> Matrix:
    """Z-scored by region, with zeros for one that is constant or has gaps, and for a time point that is scrubbed."""
    known = np.isfinite(series)
    times = np.asarray((known & (series != 0)).any(1))
    usable = known[times].all(axis=0) & (
        np.nanmax(series[times], 0, initial=-np.inf) > np.nanmin(series[times], 0, initial=np.inf)
    )
    if times.sum() < _MIN_TIME_POINTS or not usable.any():
        raise UnusableScanError(
            f"it has {times.sum()} time points with a signal that varies, and needs {_MIN_TIME_POINTS}"
        )
    signals, scores = series[np.ix_(times, usable)].astype(float), np.zeros(series.shape, np.float32)
    scores[np.ix_(times, usable)] = (signals - signals.mean(0)) / signals.std(0)
    return scores * np.float32(np.sqrt(len(series) / times.sum()))


def read_series(paths: Iterable[Path]) -> Table:
    """One session's runs, each z-scored, end to end. A region that one run lacks is missing from all."""
    runs, regions, failures = [], tuple[str, ...](), []
    for path in paths:
        try:
            require_size(len((table := read_table(path)).regions), path)
            if sorted(table.regions) != sorted(regions or table.regions):
                raise UnusableScanError(f"{path.name} has other regions than the run before it")
            places = {name: place for place, name in enumerate(table.regions)}
            runs.append(standardised(table.values[:, [places[name] for name in regions]] if regions else table.values))
            regions = regions or table.regions
        except UnusableScanError as error:
            failures.append(error)
    if not runs:
        raise failures[0]
    for failure in failures:
        log.warning("Left out one run: %s.", failure)
    return Table(np.concatenate(runs) * np.all([run.any(0) for run in runs], 0), regions)


def from_series(table: Table) -> Connectome:
    return _tidy(
        Connectome(table.values.T @ table.values / len(table.values), table.regions, np.asarray(table.values.any(0)))
    )


def _edges(table: Table) -> Matrix:
    return table.values[~np.eye(len(table.values), dtype=bool)]


def exceeds_r(table: Table) -> bool:
    """Whether it cannot be Pearson's r."""
    return bool((np.abs(_edges(table)) > 1 + _SLACK).any() or np.isinf(table.values.diagonal()).any())


def shows_fisher_z(table: Table) -> bool:
    """Beyond r, and neither a covariance nor spoilt by a code for missing."""
    matrix = _symmetric(table.values, structural=False)
    return (
        exceeds_r(table) and np.abs(matrix).max() <= _LARGEST_Z and not _is_covariance(matrix, table.values.diagonal())
    )


def _symmetric(values: Matrix, structural: bool) -> Matrix:
    upper, lower = (
        np.triu(np.nan_to_num(half, posinf=_LARGEST_Z, neginf=-_LARGEST_Z), 1) for half in (values, values.T)
    )
    if upper.any() and lower.any():
        if not structural and not np.allclose(upper, lower, atol=_SLACK, rtol=_SLACK):
            raise UnusableScanError("its matrix is not symmetric, so it does not hold correlations")
        upper, lower = upper / 2, lower / 2
    return np.asarray(upper + lower + (upper + lower).T)


def from_matrix(table: Table, structural: bool = False, fisher: bool = False) -> Connectome:
    """One triangle is enough, and the diagonal may hold anything. `fisher` says that the dataset holds Fisher's z."""
    matrix, diagonal = _symmetric(table.values, structural), table.values.diagonal()
    if structural:
        if (matrix < 0).any():
            raise UnusableScanError("it has negative weights, so it is not a structural connectome")
    elif _is_covariance(matrix, diagonal):
        spread = np.sqrt(np.nan_to_num(diagonal)).clip(1e-30)
        matrix = matrix / spread / spread[:, None]
    elif np.abs(matrix).max() > _LARGEST_Z:
        raise UnusableScanError(
            f"it holds {np.abs(matrix).max():g}, which is neither r nor Fisher's z. Is it structural?"
        )
    elif fisher:
        matrix = np.tanh(matrix)
    elif exceeds_r(table):
        raise UnusableScanError("it holds values beyond ±1, as Fisher's z does, while the dataset's other files hold r")
    return _tidy(Connectome(matrix, table.regions, np.asarray(matrix.any(0)) | structural, structural))


def _is_covariance(matrix: Matrix, diagonal: Matrix) -> bool:
    """No convention for r or z has a diagonal that varies and bounds the edges."""
    variances = diagonal[matrix.any(0)]
    if (
        not len(variances)
        or not (np.isfinite(variances) & (variances > 0)).all()
        or np.ptp(variances) < 0.01 * variances.max()
    ):
        return False
    return bool((np.square(matrix) <= (1 + _SLACK) * np.nan_to_num(np.outer(diagonal, diagonal))).all())


def read_matrix(path: Path) -> Table:
    table = read_table(path, square=True)
    require_size(len(table.values), path)
    return table
