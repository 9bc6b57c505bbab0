"""An atlas's regions, and how two lists of them line up. A region is known by a code, so that no label travels."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from blake3 import blake3
from pydantic import BaseModel, Field, ValidationError

from neurofed_common.errors import NeuroFedError, require_format
from neurofed_common.tensors import TensorError
from neurofed_common.weights import ForeignFileError, Noted, load_weights

MAX_REGIONS = 1200  # Schaefer's finest atlas has 1,056 with its subcortex
ATLAS_NAME = r"[A-Za-z0-9+]{1,60}"
MAP_FORMAT = 1
LARGEST_NUMBER = 2**32
_SHARED = 0.9  # of the regions: with fewer labels in common, two lists are of different atlases


class RegionError(NeuroFedError):
    """The message completes "Skipped sub-01: ..."."""


def numbered(count: int) -> tuple[str, ...]:
    """The labels of regions that have none."""
    return tuple(map(str, range(1, count + 1)))


def codes(labels: Iterable[str]) -> tuple[int, ...]:
    return tuple(
        int(label)
        if re.fullmatch(r"[0-9]{1,9}", label)
        else int.from_bytes(blake3(label.casefold().encode()).digest(8)) | LARGEST_NUMBER
        for label in labels
    )


def is_unlabelled(regions: Sequence[int]) -> bool:
    return list(regions) == list(range(1, len(regions) + 1))


def align(have: Sequence[int], wanted: Sequence[int]) -> list[int | None]:
    """Where each wanted region is among those had. By label, or by position where one list is merely 1, 2, 3..."""
    places = {region: place for place, region in enumerate(have)}
    shared, unlabelled = len(places.keys() & set(wanted)), is_unlabelled(have) or is_unlabelled(wanted)
    if len(have) == len(wanted) and shared < len(have) and unlabelled:
        return list(range(len(have)))
    # A shorter count from 1 does not say which regions it lacks.
    if is_unlabelled(min(have, wanted, key=len)) and len(have) != len(wanted):
        raise RegionError(
            f"it has {len(have)} regions where {len(wanted)} are expected, and mere numbers cannot align them"
        )
    if shared < _SHARED * max(len(have), len(wanted)):
        raise RegionError(f"it has {len(have)} regions where {len(wanted)} are expected, and {shared} labels in common")
    return [places.get(region) for region in wanted]


class Quality(BaseModel, frozen=True):
    """The mean correlation of mapped with true edges, in people that the map was not fitted on."""

    people: int
    edge_r: float
    individual_r: float  # with the group's mean taken out


class MapNotes(BaseModel, frozen=True):
    """What an atlas map's file says of itself, beside its tensors."""

    map_format: int = MAP_FORMAT
    source: str = Field(pattern=f"^{ATLAS_NAME}$")
    target: str = Field(pattern=f"^{ATLAS_NAME}$")
    source_regions: tuple[str, ...] = Field(min_length=2, max_length=MAX_REGIONS)
    target_regions: tuple[str, ...] = Field(min_length=2, max_length=MAX_REGIONS)
    method: str
    origin: str
    people: int = 0  # that it was fitted on
    rank: int | None = Field(default=None, ge=1)  # how many eigencomponents of a connectome are mapped, if not all
    quality: Quality | None = None

    @classmethod
    def of(cls, notes: Mapping[str, Any], what: object) -> "MapNotes":
        if "map_format" not in notes:
            raise NeuroFedError(f"{what} is not an atlas map. Make one with `neurofed atlas fit` or `atlas import`.")
        require_format(what, notes["map_format"], MAP_FORMAT)
        try:
            return cls.model_validate(notes)
        except ValidationError as error:
            raise NeuroFedError(f"{what} is not a valid atlas map: {error.errors()[0]['msg']}.") from None


def preference(atlas: str, maps: Sequence[MapNotes]) -> list[str]:
    """The atlases that can be used, without case, and the best first."""
    ranked = sorted(maps, key=lambda notes: -notes.quality.individual_r if notes.quality else 0)
    return [atlas.casefold(), *(notes.source.casefold() for notes in ranked)]


def read_map_file(path: Path) -> Noted:
    if not path.is_file():
        raise NeuroFedError(f"There is no map at {path}. Check the path, or make it with `neurofed atlas fit`.")
    try:
        return load_weights(path)
    except (ForeignFileError, TensorError):
        raise NeuroFedError(
            f"{path} is not a NeuroFed atlas map, or is damaged. `neurofed atlas import` takes a published one."
        ) from None
