"""A model for small cohorts and CPUs: fixed measurements of each region of the brain, under a linear layer.

A convolutional network needs many hundreds of scans to learn what tissue is. This one is told. It measures how
much of each brightness a region holds, and how sharply its sulci and gyri stand out. The regions are places in
the grid, so the scans must be registered.
"""

import math

import torch
from torch import Tensor, nn

from neurofed_common.grid import Grid
from neurofed_node.models.parts import Measured, Standardise

_SPACING_MM, _WIDTH_MM = 14, 9  # of the regions, which are Gaussian and overlap
_LENGTH = 20  # of the standardised features: at the default learning rate, a hundred rounds then converge
_BRIGHTNESS = torch.linspace(0.2, 1.3, 8)  # the brain's own level is 1
_RELIEF_BRIGHTNESS = torch.linspace(0.4, 1.2, 5)


def _regions(side: int, voxel_mm: float) -> Tensor:
    """Each voxel's share in each region, along one axis."""
    count = 2 * math.ceil(side * voxel_mm / _SPACING_MM / 2)
    voxels, centres = ((torch.arange(n) - (n - 1) / 2) * mm for n, mm in ((side, voxel_mm), (count, _SPACING_MM)))
    weights = torch.exp(-0.5 * ((voxels[:, None] - centres) / _WIDTH_MM) ** 2)
    return weights / weights.sum(0)


def _near(values: Tensor, levels: Tensor) -> list[Tensor]:
    return [(1 - (values - level).abs_() / float(levels[1] - levels[0])).relu_() for level in levels.tolist()]


class RegionalMeasures(nn.Module):
    """(N, C, X, Y, Z) to (N, features). It has nothing to learn. The two hemispheres are averaged."""

    def __init__(self, channels: int, grid: Grid) -> None:
        super().__init__()
        across, along, up = (_regions(side, grid.voxel_mm) for side in grid.shape)
        across = (across + across.flip(0))[:, : across.shape[1] // 2] / 2
        self._regions = across, along, up
        maps = len(_BRIGHTNESS) + len(_RELIEF_BRIGHTNESS) + 2
        self.features = channels * maps * math.prod(weights.shape[1] for weights in self._regions)

    def _measure(self, scan: Tensor) -> Tensor:
        scan = scan - scan.min()
        smooth = scan = scan * (scan.sum() / scan.square().sum())
        for axis in range(3):
            smooth = (smooth.roll(1, axis) + 2 * smooth + smooth.roll(-1, axis)) / 4
        relief = scan - smooth
        by_tissue = [tissue * relief.abs() for tissue in _near(smooth, _RELIEF_BRIGHTNESS)]
        groups = []
        for maps in (_near(scan, _BRIGHTNESS), [relief.relu(), (-relief).relu()], by_tissue):
            regional = torch.stack(maps)
            for weights in self._regions:
                regional = torch.tensordot(regional, weights.to(scan.device), ([1], [0]))
            groups.append(regional.flatten())
        return torch.cat(groups)

    def forward(self, scans: Tensor) -> Tensor:
        return torch.stack([torch.cat([self._measure(channel) for channel in scan]) for scan in scans])


def morphometry(channels: int, outputs: int, grid: Grid) -> Measured:
    measures = RegionalMeasures(channels, grid)
    return Measured(
        measures, nn.Sequential(Standardise(measures.features, _LENGTH), nn.Linear(measures.features, outputs))
    )
