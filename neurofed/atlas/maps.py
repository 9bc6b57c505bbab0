"""Making, using and reading atlas maps, on this machine."""

import re
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Literal

import numpy as np

from neurofed.defaults import StrPath
from neurofed_common.errors import NeuroFedError
from neurofed_common.regions import ATLAS_NAME, MapNotes, numbered, read_map_file
from neurofed_node.anatomy.volume import UnusableScanError
from neurofed_node.connectomes import fitting, transport
from neurofed_node.connectomes.atlas_map import AtlasMap
from neurofed_node.connectomes.connectome import (
    Connectome,
    exceeds_r,
    from_matrix,
    from_series,
    read_matrix,
    read_series,
)
from neurofed_node.connectomes.files import atlas_of, is_series
from neurofed_node.connectomes.tables import Table, read_table, require_size, write_table
from neurofed_node.datasets.bids import parse_selection
from neurofed_node.datasets.dataset import Dataset

Method = Literal["regression", "transport", "overlap"]


def _saved(source: str, target: str, out: StrPath, make: Callable[[], AtlasMap]) -> MapNotes:
    for name in (source, target):
        if not re.fullmatch(ATLAS_NAME, name):
            raise NeuroFedError(
                f'"{name}" cannot name an atlas. Use letters and digits, as after atlas- in the files\' names.'
            )
    if source.casefold() == target.casefold():
        raise NeuroFedError("The source and the target are one atlas, which needs no map.")
    if Path(out).exists():
        try:
            show(out)
        except NeuroFedError:
            raise NeuroFedError(f"{out} exists, and is not an atlas map. Give another --out.") from None
    Path(out).parent.mkdir(parents=True, exist_ok=True)
    (made := make()).save(Path(out))
    return made.notes


def fit(
    data: StrPath | None = None,
    *,
    source: str,
    target: str,
    out: StrPath,
    method: Method = "regression",
    volumes: tuple[StrPath, StrPath] | None = None,
    epsilon: float = transport.EPSILON,
    rank: int = transport.RANK,
    select: str = "",
) -> MapNotes:
    """Learn a map from people who have both atlases, and are in no site. `overlap` needs only the label `volumes`."""
    if (method == "overlap") != bool(volumes) or not (data or volumes):
        raise NeuroFedError(
            "Give --data with time series in both atlases, or else --method overlap and both label volumes."
        )
    if epsilon < 0.002:
        raise NeuroFedError("--epsilon must be at least 0.002: below that, Sinkhorn's kernel underflows.")

    def make() -> AtlasMap:
        dataset = Dataset(Path(data), parse_selection(select)) if data else None
        if dataset and not volumes:
            return fitting.fit_map(
                fitting.Reference.read(dataset, (source, target)), source, target, method, epsilon, rank or None
            )
        made = fitting.overlap_map(source, target, [Path(volume) for volume in volumes or ()])
        if not dataset:
            return made
        reference = fitting.Reference.read(
            dataset, (source, target), (made.notes.source_regions, made.notes.target_regions)
        )
        return AtlasMap(made.notes.model_copy(update={"quality": fitting.quality(made, reference.pairs)}), made.arrays)

    return _saved(source, target, out, make)


def _published(path: Path) -> np.ndarray:
    try:
        weights = np.load(path)["Trans"] if path.suffix == ".npz" else read_table(path).values
        weights = np.asarray(weights, float)
    except (KeyError, ValueError, IndexError, EOFError, zipfile.BadZipFile, UnusableScanError) as error:
        raise NeuroFedError(f"{path} is neither FLECHA's .npz, with the key Trans, nor CAROT's CSV: {error}.") from None
    if weights.ndim != 2 or min(weights.shape) < 2 or not np.isfinite(weights).all() or (weights < 0).any():
        raise NeuroFedError(
            f"{path} does not hold a transport plan: a matrix of source × target weights, none negative."
        )
    require_size(max(weights.shape), path)
    return weights


def import_map(file: StrPath, *, source: str, target: str, out: StrPath, rank: int = transport.RANK) -> MapNotes:
    """Take in a published FLECHA or CAROT map. Its regions have no labels, so they go by position."""

    def make() -> AtlasMap:
        weights = _published(Path(file))
        regions = {"source_regions": numbered(weights.shape[0]), "target_regions": numbered(weights.shape[1])}
        notes = {
            "source": source,
            "target": target,
            "method": "transport",
            "origin": f"imported from {Path(file).name}",
        }
        return AtlasMap(
            MapNotes.model_validate(notes | regions | {"rank": rank or None}),
            {"weights": transport.columns_summing_to_one(weights)},
        )

    return _saved(source, target, out, make)


def show(map: StrPath) -> MapNotes:
    """What a map says of itself."""
    return MapNotes.of(read_map_file(Path(map)).notes, map)


def _one_connectome(path: Path, structural: bool, fisher: bool) -> Connectome:
    if not is_series(path):
        try:
            table = read_matrix(path)
        except UnusableScanError:
            values = read_table(path).values
            corner = values[: (side := min(values.shape)), :side]  # of a matrix that was cut short, it is symmetric
            if structural or "mat" in path.stem.rpartition("_")[2] or np.allclose(corner, corner.T, equal_nan=True):
                raise
        else:
            return from_matrix(table, structural, fisher or exceeds_r(table))
    return from_series(read_series([path]))


def apply(map: StrPath, connectome: StrPath, *, out: StrPath, structural: bool = False, fisher: bool = False) -> None:
    """Write one connectome, given as a matrix or as time series, as a matrix in the map's target atlas."""
    atlas_map = AtlasMap.load(Path(map))
    if Path(out).resolve() in (Path(map).resolve(), Path(connectome).resolve()):
        raise NeuroFedError(f"{out} is one of the inputs. Give another --out.")
    if (named := atlas_of(Path(connectome))) and named.casefold() != atlas_map.notes.source.casefold():
        raise NeuroFedError(
            f"{connectome} is in {named}, and the map is from {atlas_map.notes.source}. Use another map."
        )
    try:
        if Path(out).exists() and Path(out).stat().st_size:
            read_matrix(Path(out))
    except UnusableScanError:
        raise NeuroFedError(f"{out} exists, and is not a connectome. Give another --out.") from None
    try:
        given = _one_connectome(Path(connectome), structural, fisher).on(atlas_map.source_codes)
    except UnusableScanError as error:
        raise NeuroFedError(f"Cannot map {connectome} from {atlas_map.notes.source}: {error}.") from None
    Path(out).parent.mkdir(parents=True, exist_ok=True)
    write_table(Path(out), Table(atlas_map.apply(given), atlas_map.notes.target_regions))
