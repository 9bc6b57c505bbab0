"""Making an atlas map: from a reference cohort that has both atlases, or from the two label volumes."""

import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from scipy import ndimage
from threadpoolctl import threadpool_limits

from neurofed_common.errors import NeuroFedError
from neurofed_common.regions import MAX_REGIONS, MapNotes, Quality, RegionError, align, codes
from neurofed_common.tensors import Array
from neurofed_node import machine
from neurofed_node.anatomy.volume import UnusableScanError, read_volume
from neurofed_node.connectomes import regression, transport
from neurofed_node.connectomes.atlas_map import AtlasMap
from neurofed_node.connectomes.connectome import Connectome, from_series, read_series
from neurofed_node.connectomes.features import edges, log_edges
from neurofed_node.connectomes.files import ConnectomeFiles, is_series
from neurofed_node.connectomes.regression import Pair
from neurofed_node.connectomes.tables import Matrix, Table
from neurofed_node.datasets.bids import Scan
from neurofed_node.datasets.dataset import Dataset
from neurofed_node.datasets.findings import Findings

log = logging.getLogger(__name__)

_MIN_PEOPLE, _MAX_PEOPLE = 10, 500  # a map has long settled by then
_CALIBRATION_PEOPLE = 200
_HELD_OUT_EVERY = 5
_TIME_POINTS = 1000


def _on(table: Table, regions: Sequence[str]) -> Matrix:
    try:
        places = align(codes(table.regions), codes(regions))
    except RegionError as error:
        raise UnusableScanError(str(error)) from None
    return np.where([place is not None for place in places], table.values[:, [place or 0 for place in places]], 0)


class Reference(NamedTuple):
    """People with time series of one scan in two atlases. One session of each is used."""

    name: str
    regions: tuple[tuple[str, ...], tuple[str, ...]]
    pairs: list[Pair]

    @classmethod
    def read(cls, dataset: Dataset, atlases: Sequence[str], regions: Sequence[tuple[str, ...]] = ()) -> Self:
        files, found = ConnectomeFiles(dataset), Findings[Pair]()
        files.require_some()
        sides = [
            {s: p for s, p in files.by_atlas.get(name.casefold(), {}).items() if is_series(p[0])} for name in atlases
        ]
        for name, side in zip(atlases, sides, strict=True):
            if not side:
                raise NeuroFedError(
                    f"{dataset.root} has no time series in {name} (its atlases: {', '.join(files.names.values())})."
                )
        source, target = regions or [files.regions(name.casefold()) for name in atlases]
        scans: dict[str, Scan] = {scan.person: scan for scan in reversed(sides[0]) if scan in sides[1]}
        for scan in sorted(scans.values(), key=str)[:_MAX_PEOPLE]:
            try:
                pair = _on(read_series(sides[0][scan]), source), _on(read_series(sides[1][scan]), target)
                if len(pair[0]) != len(pair[1]):
                    raise UnusableScanError(f"its time series have {len(pair[0])} and {len(pair[1])} points")
                found.values[scan] = pair
            except UnusableScanError as error:
                found.skipped[scan] = str(error)
        found.log()
        if len(found.values) < _MIN_PEOPLE:
            raise NeuroFedError(
                f"Only {len(found.values)} people have time series in both {' and '.join(atlases)}, and a map needs "
                f"{_MIN_PEOPLE}. Without paired data, use --method overlap."
            )
        return cls(
            str(dataset.description.get("Name") or dataset.root.resolve().name),
            (source, target),
            list(found.values.values()),
        )


def _connectome(series: Matrix) -> Connectome:
    return from_series(Table(series, None))


def quality(atlas_map: AtlasMap, pairs: Sequence[Pair]) -> Quality:
    mapped = np.stack([edges(atlas_map.apply(_connectome(source))) for source, _ in pairs])
    true = np.stack([edges(_connectome(target).matrix) for _, target in pairs])

    def mean_r(ones: Matrix, others: Matrix) -> float:
        return round(float(np.nanmean([np.corrcoef(pair)[0, 1] for pair in zip(ones, others, strict=True)])), 3)

    return Quality(
        people=len(pairs),
        edge_r=mean_r(mapped, true),
        individual_r=mean_r(mapped - mapped.mean(0), true - true.mean(0)),
    )


def _calibrated(atlas_map: AtlasMap, pairs: Sequence[Pair]) -> dict[str, Array]:
    def both(pair: Pair) -> tuple[Matrix, Matrix]:
        return atlas_map.uncalibrated_log_edges(_connectome(pair[0])), log_edges(_connectome(pair[1]).matrix)

    with ThreadPoolExecutor(machine.cores()) as pool, threadpool_limits(1):
        mapped, true = map(np.stack, zip(*pool.map(both, pairs[:_CALIBRATION_PEOPLE]), strict=True))
    return atlas_map.arrays | regression.fit_calibration(mapped, true)


def fit_map(reference: Reference, source: str, target: str, method: str, epsilon: float, rank: int | None) -> AtlasMap:
    """Its quality is that of a map fitted without every fifth person, on those people."""
    pairs, held_out = reference.pairs, reference.pairs[::_HELD_OUT_EVERY]
    others = [pair for index, pair in enumerate(pairs) if index % _HELD_OUT_EVERY]
    notes = MapNotes(
        source=source,
        target=target,
        source_regions=reference.regions[0],
        target_regions=reference.regions[1],
        method=method,
        origin=f"fitted on {reference.name}" + f", with epsilon {epsilon:g}" * (method == "transport"),
        people=len(pairs),
        rank=rank if method == "transport" else None,
    )
    if method == "transport":
        trial = {"weights": transport.fit_transport(others, epsilon, _TIME_POINTS // 4)}
        arrays = {"weights": transport.fit_transport(pairs, epsilon, _TIME_POINTS)}
    else:
        trial = regression.fit_regression(others)
        arrays = _calibrated(AtlasMap(notes, regression.fit_regression(pairs)), pairs)
    return AtlasMap(notes.model_copy(update={"quality": quality(AtlasMap(notes, trial), held_out)}), arrays)


def overlap_map(source: str, target: str, volumes: Sequence[Path]) -> AtlasMap:
    """Each target region is the mean of the source regions that it covers. Both volumes must be in one space."""
    try:
        one, other = map(read_volume, volumes)
    except UnusableScanError as error:
        raise NeuroFedError(f"Cannot use a label volume: {error}.") from None
    numbers = [np.unique(volume.data[volume.data > 0]) for volume in (one, other)]
    for path, found in zip(volumes, numbers, strict=True):
        if len(found) > MAX_REGIONS or not np.allclose(found, found.round(), atol=1e-3):
            raise NeuroFedError(f"{path} is not a volume of up to {MAX_REGIONS:,} whole-numbered regions.")
    under = ndimage.affine_transform(
        one.data, np.linalg.inv(one.affine) @ other.affine, output_shape=other.data.shape, order=0, mode="grid-constant"
    )
    both, counts = (under > 0) & (other.data > 0), np.zeros((len(numbers[0]), len(numbers[1])))
    np.add.at(counts, (np.searchsorted(numbers[0], under[both]), np.searchsorted(numbers[1], other.data[both])), 1)
    if counts.any(0).mean() < 0.5:
        raise NeuroFedError(f"Most regions of {volumes[1]} lie outside {volumes[0]}. Check that both are in one space.")
    source_regions, target_regions = (tuple(f"{number:.0f}" for number in found) for found in numbers)
    origin = f"from {volumes[0].name} and {volumes[1].name}"
    notes = MapNotes(
        source=source,
        target=target,
        source_regions=source_regions,
        target_regions=target_regions,
        method="overlap",
        origin=origin,
    )
    return AtlasMap(notes, {"weights": transport.columns_summing_to_one(counts)})
