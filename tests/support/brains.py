"""Synthetic brains that are good enough to preprocess."""

import functools

import nibabel as nib
import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation

from neurofed.synthetic.brain import smooth_noise
from neurofed_common.grid import Grid
from neurofed_node.anatomy.grid import affine_of
from neurofed_node.preprocessing.template import template

GRID = Grid(2, (96, 112, 96))


@functools.cache
def _skull_and_scalp():
    outside = ndimage.distance_transform_edt(template(GRID).data < 20, sampling=2)
    return np.select([outside == 0, outside < 3, outside < 8, outside < 14], [0, 35, 12, 230], 0)


def brain(seed=0, *, head=False, paint=None):
    """The template under a bias field and noise. `paint` maps its intensities to another contrast's."""
    rng, tissue = np.random.default_rng(seed), template(GRID).data
    tissue = tissue * (tissue >= 20)
    tissue = (paint(tissue) * (tissue > 0) if paint else tissue) + head * _skull_and_scalp()
    field = np.exp(0.15 * smooth_noise(tissue.shape, rng, 3))
    return (tissue * field * rng.normal(1, 0.05, tissue.shape)).astype(np.float32)


def pose(seed=0):
    """From the template's millimetres to a scanner's."""
    rng = np.random.default_rng(seed)
    turn = Rotation.from_euler("xyz", rng.uniform(-1, 1, 3) * (25, 10, 10), degrees=True).as_matrix()
    return nib.affines.from_matvec(turn * rng.uniform(0.85, 0.98, 3), rng.normal(0, 20, 3))


def scanned(data=None, seed=0, moved=None):
    affine = (np.eye(4) if moved is None else moved) @ pose(seed) @ affine_of(GRID)
    return nib.Nifti1Image(brain(seed) if data is None else np.asarray(data, np.float32), affine)
