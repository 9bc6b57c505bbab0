"""How scans were prepared, as models record it and messages say it."""

from typing import Self

from pydantic import BaseModel

from neurofed_common.grid import Grid
from neurofed_common.v1.task_pb2 import Preprocessing


class Prepared(BaseModel, frozen=True):
    fingerprint: str
    registered: bool = False
    detour: Grid | None = None  # the grid that they were stored on, if neither the standard one nor the plan's
    regions: tuple[int, ...] = ()  # of connectomes

    @classmethod
    def of(cls, wire: Preprocessing) -> Self:
        x, y, z = (*wire.detour_shape, 0, 0, 0)[:3]
        detour = Grid(wire.detour_voxel_mm, (x, y, z)) if x else None
        return cls(
            fingerprint=f"{wire.fingerprint:016x}",
            registered=wire.registered,
            detour=detour,
            regions=tuple(wire.regions),
        )

    @property
    def wire(self) -> Preprocessing:
        voxel_mm, shape = self.detour or (0, ())
        return Preprocessing(
            fingerprint=int(self.fingerprint, 16),
            registered=self.registered,
            detour_voxel_mm=voxel_mm,
            detour_shape=shape,
            regions=self.regions,
        )

    def __str__(self) -> str:
        how = "registered to MNI152" if self.registered else "taken as they are"
        how = f"connectomes of {len(self.regions)} regions" if self.regions else how
        return f"{how}{f' and stored as {self.detour}' if self.detour else ''} (fingerprint {self.fingerprint})"
