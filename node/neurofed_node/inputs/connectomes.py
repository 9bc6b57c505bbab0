"""Connectomes as a plan wants them: in its atlas, mapped here if need be, as one vector of edges each."""

import logging
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
from blake3 import blake3
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from neurofed_common.errors import NeuroFedError
from neurofed_common.plan_parts import Connectomes
from neurofed_common.preprocessing import Prepared
from neurofed_common.regions import RegionError, align, codes, preference
from neurofed_common.tensors import Tensors
from neurofed_common.v1.task_pb2 import Atlas
from neurofed_node.anatomy.volume import UnusableScanError
from neurofed_node.connectomes import features
from neurofed_node.connectomes.atlas_map import AtlasMap
from neurofed_node.connectomes.files import ConnectomeFiles, atlas_of
from neurofed_node.connectomes.tables import Matrix
from neurofed_node.datasets.bids import Scan
from neurofed_node.datasets.dataset import Dataset, unreadable
from neurofed_node.datasets.findings import Findings
from neurofed_node.inputs.cache import Progress, TensorCache

log = logging.getLogger(__name__)

METHOD = 1  # changes whenever the same connectome would give other features
_NOTES_LISTED = 3


def atlases_in(dataset: Dataset, wanted: Connectomes, min_subjects: int) -> list[Atlas]:
    """For the coordinator. The commonest come first."""
    files = ConnectomeFiles(dataset, wanted.kind == "structural")
    files.require_some()
    people = {name: len({scan.person for scan in scans}) for name, scans in files.by_atlas.items()}
    if not (
        common := sorted((name for name in people if people[name] >= min_subjects), key=lambda name: -people[name])
    ):
        raise unreadable(f"Under {min_subjects} people in {dataset.root} have a connectome in any one atlas.")
    return [Atlas(name=files.names[name], regions=codes(files.regions(name))) for name in common]


class MappedConnectomes:
    preprocesses = False

    def __init__(
        self, dataset: Dataset, wanted: Connectomes, maps: Sequence[AtlasMap], regions: Sequence[int] = ()
    ) -> None:
        """Without `regions`, they are the first map's, or else the dataset's own."""
        self._wanted, self._files = wanted, ConnectomeFiles(dataset, wanted.kind == "structural")
        self._files.require_some()
        self.found = self._files.in_any_of(preference(wanted.atlas, [one.notes for one in maps]))
        if not self.found.values:
            source = next(iter(self._files.names.values()))
            raise unreadable(
                f"{dataset.root} has connectomes in {', '.join(self._files.names.values())}, and there is no map from "
                f"{source} to {wanted.atlas}. `neurofed atlas fit --source {source} --target {wanted.atlas}` makes one."
            )
        own = maps[0].notes.target_regions if maps else () if regions else self._files.regions(wanted.atlas.casefold())
        self._regions = tuple(regions) or codes(own)
        used = {atlas_of(paths[0]).casefold() for paths in self.found.values.values()}
        self._maps = {one.notes.source.casefold(): one for one in maps if one.notes.source.casefold() in used}
        self._orders = {name: self._edge_order(one) for name, one in self._maps.items()}

    @property
    def prepared(self) -> Prepared:
        steps = f"{METHOD} {self._wanted.kind} {self._wanted.features}"
        return Prepared(fingerprint=blake3(steps.encode()).hexdigest(8), regions=self._regions)

    def _edge_order(self, atlas_map: AtlasMap) -> NDArray[np.int64]:
        """Where each of the model's edges is among the map's. -1 for a region that the map lacks."""
        try:
            places = align(codes(atlas_map.notes.target_regions), self._regions)
        except RegionError as error:
            raise NeuroFedError(
                f"The map from {atlas_map.notes.source} leads to another {self._wanted.atlas}: {error}."
            ) from None
        side = len(atlas_map.notes.target_regions)
        numbers, order = np.full((side + 1, side + 1), -1), [side if place is None else place for place in places]
        numbers[np.triu_indices(side, 1)] = np.arange(side * (side - 1) // 2)
        return np.asarray(np.maximum(numbers, numbers.T)[np.ix_(order, order)][np.triu_indices(len(order), 1)])

    def _decode(self, paths: Sequence[Path]) -> tuple[NDArray[np.float16], str | None]:
        atlas_map = self._maps.get(name := atlas_of(paths[0]).casefold())
        connectome = self._files.read(paths).on(atlas_map.source_codes if atlas_map else self._regions)
        logged = self._wanted.features == "log" and not connectome.structural
        vector: Matrix
        if atlas_map and logged:
            vector = atlas_map.log_edges(connectome)
        else:
            take = (
                features.log_edges if logged else features.structural_edges if connectome.structural else features.edges
            )
            vector = take(atlas_map.apply(connectome) if atlas_map else connectome.matrix)
        vector = np.append(vector, 0)[self._orders[name]] if atlas_map else vector
        return vector.astype(np.float16), connectome.note

    def inspect(
        self, scans: Collection[Scan], store: Path | None, thorough: bool
    ) -> tuple[Findings[Sequence[Path]], bool]:
        """Every file is read, so the second value is always True."""
        found = Findings[Sequence[Path]]()
        for scan in scans:
            paths = self.found.values[scan]
            atlas_map = self._maps.get(atlas_of(paths[0]).casefold())
            try:
                found.note(
                    scan, self._files.read(paths).on(atlas_map.source_codes if atlas_map else self._regions).note
                )
                found.values[scan] = paths
            except UnusableScanError as error:
                found.skipped[scan] = str(error)
        return found, True

    def tensors(
        self, scans: Collection[Scan], cache: TensorCache, store: Path, threads: int, progress: Progress
    ) -> Findings[Path]:
        maps = sorted(
            (name, Tensors.pack(one.arrays).digest, one.notes.model_dump_json()) for name, one in self._maps.items()
        )
        method = f"{self.prepared.fingerprint} {self._regions} {maps} {self._files.holds_fisher_z}"
        with threadpool_limits(1):  # the connectomes go side by side
            found = cache.fill(
                {scan: self.found.values[scan] for scan in scans}, method, self._decode, threads, progress
            )
        if len(found.notes) > _NOTES_LISTED:  # most scans lack a region or two, which is no news
            log.info("%d connectomes have constant or missing regions. `check` lists them.", len(found.notes))
            found.notes.clear()
        return found

    def forget_others(self, store: Path) -> None:
        """Connectomes are kept nowhere but in the tensor cache."""
