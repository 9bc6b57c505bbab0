"""The fingerprint: two scans with the same one were prepared alike."""

import functools
import json
from importlib.metadata import distribution
from pathlib import Path
from typing import Self

from blake3 import blake3
from pydantic import BaseModel, Field, ValidationError

from neurofed_common.errors import require_format
from neurofed_common.grid import STANDARD, Grid
from neurofed_node.datasets.dataset import DESCRIPTION_FILE, Dataset, unreadable
from neurofed_node.preprocessing.template import template_file

KEY = "NeuroFedPreprocessing"  # in a derivative's description
FORMAT = 1
METHOD = 1  # changes whenever the same scan would give another tensor
STEPS = ("RAS", "brain extraction (deepbet)", "N4", "12-parameter affine to MNI152", "linear resampling")


def first_grid(grid: Grid) -> Grid:
    """Where a scan is interpolated. Coarser grids average these voxels, so one preprocessing serves them all."""
    return grid if grid.voxel_mm < STANDARD.voxel_mm else STANDARD


def _digest(*parts: object) -> str:
    return blake3(json.dumps([METHOD, *parts]).encode()).hexdigest(8)


@functools.cache
def registered_fingerprint() -> str:
    weights = [
        Path(str(distribution("deepbet").locate_file(f"data/models/{name}.pt"))) for name in ("bbox_model", "model")
    ]
    return _digest(STEPS, [blake3(path.read_bytes()).hexdigest() for path in (template_file(), *weights)])


def unprocessed_fingerprint(space: str) -> str:
    return _digest("none", space)


class Recipe(BaseModel, frozen=True):
    """What a derivative says of itself."""

    format: int = FORMAT
    fingerprint: str = Field(pattern="^[0-9a-f]{16}$")
    voxel_mm: float
    shape: tuple[int, int, int]

    @property
    def grid(self) -> Grid:
        return Grid(self.voxel_mm, self.shape)

    @classmethod
    def present(cls, grid: Grid) -> Self:
        return cls(fingerprint=registered_fingerprint(), voxel_mm=grid.voxel_mm, shape=grid.shape)

    @classmethod
    def of(cls, dataset: Dataset) -> Self | None:
        """None unless `neurofed preprocess` wrote this dataset."""
        if not isinstance(stated := dataset.description.get(KEY), dict):
            return None
        require_format(dataset.root, stated.get("format"), FORMAT)
        try:
            return cls.model_validate(stated)
        except ValidationError:
            raise unreadable(f"{KEY} in {dataset.root / DESCRIPTION_FILE} is damaged. Preprocess again.") from None

    def __str__(self) -> str:
        return f"{self.grid}, fingerprint {self.fingerprint}"
