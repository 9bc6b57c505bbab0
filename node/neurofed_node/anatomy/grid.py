"""Bringing a scan to a grid."""

import numpy as np
from nibabel.affines import apply_affine, from_matvec, voxel_sizes
from numpy.typing import ArrayLike, NDArray

from neurofed_common.grid import Grid
from neurofed_node.anatomy.volume import Affine, UnusableScanError, Volume, Voxels

MNI_CENTRE_MM = (0, -17, 5)  # of the box round the template's brain
_FWHM_PER_SIGMA = 2.355


def affine_of(grid: Grid, centre_mm: ArrayLike = MNI_CENTRE_MM) -> Affine:
    corner = np.asarray(centre_mm) - grid.voxel_mm * (np.array(grid.shape) - 1) / 2
    return np.asarray(from_matvec(np.eye(3) * grid.voxel_mm, corner))


def resample(volume: Volume, affine: Affine, grid: Grid) -> Voxels:
    """One linear interpolation. `affine` maps the grid's voxels to the volume's millimetres."""
    from scipy import ndimage  # slow to import, and a site with connectomes never needs it

    # Smoothing up to the new voxel's width keeps fine detail from aliasing into a coarser grid.
    sigma = np.sqrt(np.maximum((grid.voxel_mm / voxel_sizes(volume.affine)) ** 2 - 1, 0)) / _FWHM_PER_SIGMA
    smooth = ndimage.gaussian_filter(volume.data, sigma, truncate=3)
    to_source = np.linalg.inv(volume.affine) @ affine
    return ndimage.affine_transform(smooth, to_source, output_shape=grid.shape, order=1, mode="grid-constant")


def centred(volume: Volume, grid: Grid) -> Affine:
    """The grid's place with the head in its middle."""
    head = volume.data > volume.data[volume.data > 0].mean() / 2
    profiles = head.sum((1, 2)), head.sum((0, 2)), head.sum((0, 1))
    centre = [np.average(np.arange(len(profile)), weights=profile) for profile in profiles]
    affine = affine_of(grid, apply_affine(volume.affine, centre))
    # A whole number of voxels, so that a scan already on the grid is moved but not blurred.
    corner = np.round(apply_affine(np.linalg.inv(volume.affine), affine[:3, 3]))
    affine[:3, 3] = apply_affine(volume.affine, corner)
    return affine


def coarsen(data: Voxels, source: Grid, target: Grid) -> Voxels:
    """Between grids with one centre. Each new voxel is the mean of the volume that it covers."""
    if source == target:
        return data
    for old_side, new_side in zip(source.shape, target.shape, strict=True):
        old = (np.arange(old_side + 1) - old_side / 2) * source.voxel_mm
        new = (np.arange(new_side + 1) - new_side / 2) * target.voxel_mm
        overlap = np.minimum.outer(old[1:], new[1:]) - np.maximum.outer(old[:-1], new[:-1])
        data = np.tensordot(data, (overlap.clip(0) / target.voxel_mm).astype(np.float32), (0, 0))
    return data


def z_scored(data: Voxels) -> NDArray[np.float16]:
    spread = data.std(dtype=np.float64)
    if not spread:
        raise UnusableScanError("it is blank on the plan's grid")
    return np.asarray((data - data.mean(dtype=np.float64)) / spread, np.float16)
