"""Five slices of an aligned brain, under the template's outline."""

import numpy as np
from PIL import Image
from scipy import ndimage

from neurofed_common.grid import Grid
from neurofed_node.anatomy.grid import MNI_CENTRE_MM, coarsen
from neurofed_node.anatomy.volume import Voxels
from neurofed_node.preprocessing.template import template

_GRID = Grid(1.4, (116, 136, 120))
_CUTS_MM = ((0, -8), (1, -20), (2, -24), (2, 12), (2, 44))  # each an axis, and a place on it
_OUTLINE = (255, 150, 0)


def _cut(data: Voxels, axis: int, place_mm: float) -> Voxels:
    index = round((place_mm - MNI_CENTRE_MM[axis]) / _GRID.voxel_mm + (_GRID.shape[axis] - 1) / 2)
    plane = np.rot90(data.take(index, axis))
    spare = max(_GRID.shape) - len(plane)
    return np.pad(plane, ((spare // 2, spare - spare // 2), (0, 0)))


def draw(data: Voxels, grid: Grid) -> Image.Image:
    brain, reference = (
        np.hstack([_cut(volume, *cut) for cut in _CUTS_MM])
        for volume in (coarsen(data, grid, _GRID), template(_GRID).data)
    )
    inside = reference > 0.15 * reference.max()
    grey = (255 * brain / max(1.0, float(np.percentile(brain, 99.5)))).clip(0, 255)
    picture = np.repeat(grey[..., None], 3, -1)
    picture[ndimage.binary_dilation(inside) & ~inside] = _OUTLINE
    return Image.fromarray(picture.astype(np.uint8))
