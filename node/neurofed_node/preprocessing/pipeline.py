"""The steps for one session's scans, in memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import fill_voids
import numpy as np
from nibabel.affines import apply_affine
from scipy import ndimage

from neurofed_common.grid import Grid
from neurofed_node.anatomy.grid import affine_of, resample
from neurofed_node.anatomy.volume import Affine, UnusableScanError, Volume, Voxels
from neurofed_node.preprocessing import quality, registration
from neurofed_node.preprocessing.bias import unbiased
from neurofed_node.preprocessing.extraction import Mask, extract_brain

_MARGIN_MM = 16  # round the brain, for the registration to see its edge
_MEDIAN = 1000  # of a brain's intensities. Whole numbers then lose nothing that matters
_SMALLEST_BRAIN_ML = 200
_CLEARLY_A_BRAIN = 0.55  # a score that no head reaches with its skull on


class Aligned(NamedTuple):
    data: Voxels  # whole numbers, on the grid that `first_grid` gives
    from_template: Affine  # the template's millimetres to the scan's
    brain: Volume  # in the scan's own space, with its bias removed


def _masked(volume: Volume, mask: Mask) -> Volume:
    if np.count_nonzero(mask & (volume.data > 0)) * volume.voxel_ml < _SMALLEST_BRAIN_ML:
        raise UnusableScanError("no brain was found in it")
    (box,) = ndimage.find_objects(mask.astype(np.uint8))
    margins = np.ceil(_MARGIN_MM / np.linalg.norm(volume.affine[:3, :3], axis=0)).astype(int)
    box = tuple(
        slice(max(0, side.start - margin), side.stop + margin) for side, margin in zip(box, margins, strict=True)
    )
    affine = volume.affine.copy()
    affine[:3, 3] = apply_affine(volume.affine, [side.start for side in box])
    return Volume(volume.data[box].clip(0) * mask[box], affine)


@contextmanager
def _itk_failures() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if "allocate memory" in str(error):
            raise MemoryError(str(error)) from error
        raise UnusableScanError(f"it could not be aligned ({str(error).strip().splitlines()[-1][-120:]})") from None


def _on_grid(brain: Volume, from_template: Affine, grid: Grid) -> Aligned:
    data = resample(brain, from_template @ affine_of(grid), grid) * (_MEDIAN / np.median(brain.data[brain.data > 0]))
    return Aligned(np.round(data).clip(0, np.iinfo(np.int16).max), from_template, brain)


def align_t1w(volume: Volume, grid: Grid) -> tuple[Aligned, Mask]:
    """Brain extraction, N4, an affine fit to the template, and one resampling. The mask is in the scan's own space."""

    def within(mask: Mask) -> tuple[Aligned, Mask]:
        with _itk_failures():
            brain = unbiased(_masked(volume, mask))
            return _on_grid(brain, registration.to_template(brain), grid), mask

    # A scan with no more tissue than a brain has been stripped already, unless it is a small child's head.
    if np.count_nonzero(volume.data > 0) * volume.voxel_ml <= quality.LARGEST_BRAIN_ML:
        aligned, mask = within(fill_voids.fill(volume.data > 0))
        if quality.alignment(aligned.data, grid) >= _CLEARLY_A_BRAIN:
            return aligned, mask
    return within(extract_brain(volume))


def align_contrast(volume: Volume, t1w: Aligned, grid: Grid) -> Aligned:
    """A FLAIR or T2w takes the T1w's mask and its way to the template, after a rigid fit for the head's movement."""
    with _itk_failures():
        from_t1w = registration.to_t1w(t1w.brain, volume)
        to_t1w_voxels = np.linalg.inv(from_t1w @ t1w.brain.affine) @ volume.affine
        mask = ndimage.affine_transform(t1w.brain.data, to_t1w_voxels, output_shape=volume.data.shape, order=0) > 0
        return _on_grid(unbiased(_masked(volume, mask)), from_t1w @ t1w.from_template, grid)
