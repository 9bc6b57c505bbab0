"""The brain of the ICBM152 2009a symmetric template, as nilearn ships it."""

import functools
from importlib.metadata import distribution
from pathlib import Path

import numpy as np

from neurofed_common.grid import Grid
from neurofed_node.anatomy.grid import affine_of, coarsen
from neurofed_node.anatomy.volume import Volume, Voxels, read_volume

SPACE = "MNI152NLin2009aSym"
_BRAIN = Grid(1, (145, 181, 155))  # the box that holds it


def template_file() -> Path:
    # By its path, since importing nilearn's loader takes as long as preprocessing a scan.
    name = "nilearn/datasets/data/mni_icbm152_t1_tal_nlin_sym_09a_converted.nii.gz"
    return Path(str(distribution("nilearn").locate_file(name)))


@functools.cache
def _brain() -> Voxels:
    whole = read_volume(template_file())
    x, y, z = np.round(affine_of(_BRAIN)[:3, 3] - whole.affine[:3, 3]).astype(int)
    return whole.data[x : x + _BRAIN.shape[0], y : y + _BRAIN.shape[1], z : z + _BRAIN.shape[2]].copy()


@functools.cache
def template(grid: Grid) -> Volume:
    return Volume(coarsen(_brain(), _BRAIN, grid), affine_of(grid))
