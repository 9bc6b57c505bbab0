"""The grid of voxels that a network sees."""

import math
from typing import NamedTuple, Self

FIELD_OF_VIEW_MM = 182  # the standard grid's 130 voxels of 1.4 mm, which hold an adult brain


class Grid(NamedTuple):
    voxel_mm: float
    shape: tuple[int, int, int]

    @classmethod
    def of(cls, voxel_mm: float | None, shape: tuple[int, int, int] | None) -> Self:
        """Whichever is not given is set so that the brain stays in view."""
        if voxel_mm is None:
            voxel_mm = round(FIELD_OF_VIEW_MM / max(shape or STANDARD.shape), 3)
        side = math.ceil(round(FIELD_OF_VIEW_MM / voxel_mm, 6))
        return cls(voxel_mm, shape or (side, side, side))

    def __str__(self) -> str:
        return f"{'×'.join(map(str, self.shape))} voxels of {self.voxel_mm:g} mm"


STANDARD = Grid(1.4, (130, 130, 130))
