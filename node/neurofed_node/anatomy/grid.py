"""Resampling a scan to the plan's grid."""

import numpy as np
from nibabel.affines import voxel_sizes
from numpy.typing import NDArray
from scipy import ndimage

from neurofed_common.plan import Input
from neurofed_node.anatomy.volume import UnusableScanError, Volume

METHOD = 1  # changes whenever the same scan would give another tensor, so that caches start afresh
_FWHM_PER_SIGMA = 2.355
_HEAD_MM = (40, 1000)  # a field of view outside this range means that the header's units are wrong


def to_grid(volume: Volume, grid: Input) -> NDArray[np.float16]:
    """RAS axes, the grid's voxel size and shape, the head in the middle, and z-scored intensities."""
    data, sizes = volume.data, voxel_sizes(volume.affine)
    if not _HEAD_MM[0] <= (extent := float((sizes * data.shape).max())) <= _HEAD_MM[1]:
        raise UnusableScanError(f"its header says that it spans {extent:g} mm, which no head scan does")
    # Smoothing up to the new voxel's width keeps fine detail from aliasing into the coarse grid.
    sigma = np.sqrt(np.maximum((grid.voxel_mm / sizes) ** 2 - 1, 0)) / _FWHM_PER_SIGMA
    smooth = ndimage.gaussian_filter(data, sigma, truncate=3)

    head = data > data[data > 0].mean() / 2
    profiles = head.sum((1, 2)), head.sum((0, 2)), head.sum((0, 1))
    centre = np.array([np.average(np.arange(len(profile)), weights=profile) for profile in profiles])
    to_source = np.linalg.inv(volume.affine[:3, :3]) * grid.voxel_mm
    # A whole number of voxels, so that a scan already on the grid is moved but not blurred.
    offset = np.round(centre - to_source @ ((np.array(grid.shape) - 1) / 2))
    resampled = ndimage.affine_transform(smooth, to_source, offset, grid.shape, order=1, mode="grid-constant")

    spread = resampled.std(dtype=np.float64)
    if not spread:
        raise UnusableScanError("it is blank on the plan's grid")
    return np.asarray((resampled - resampled.mean(dtype=np.float64)) / spread, np.float16)
