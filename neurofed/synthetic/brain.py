"""Synthetic brains that age, made from the MNI152 (2009a) template that nilearn ships.

With age the ventricles widen, the cortex thins and white matter darkens. People also differ in size,
shape, pose and pace of ageing, so no model can get every age right.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from nibabel.affines import apply_affine
from nilearn import datasets
from numpy.typing import NDArray
from scipy import ndimage
from scipy.spatial.transform import Rotation

Field = NDArray[Any]

AGES = (20, 85)
_PACE_YEARS = 3  # the deviation of a brain's apparent age from its true one
_VENTRICLES_MM, _VENTRICLES_REACH_MM = np.array([0, -10, 16]), np.array([30, 42, 14])
_WIDENING_MM = 7  # of the ventricles' walls, over the whole range of ages
_CSF = 0.2
_CENTRE_MM = np.array([0, -18, 10])


@dataclass(frozen=True)
class Template:
    """Maps at 2 mm. The first three run from 0 to 1."""

    t1: Field
    grey: Field
    white: Field
    ventricle_distance_mm: Field
    to_voxels: Field

    @classmethod
    def load(cls) -> Self:
        images = datasets.load_mni152_template(), datasets.load_mni152_gm_template(), datasets.load_mni152_wm_template()
        t1, grey, white = (
            ndimage.uniform_filter(image.get_fdata(dtype=np.float32), 3)[::2, ::2, ::2] for image in images
        )
        affine = images[0].affine @ np.diag([2, 2, 2, 1])
        outward = (
            apply_affine(affine, np.moveaxis(np.indices(t1.shape), 0, -1)) - _VENTRICLES_MM
        ) / _VENTRICLES_REACH_MM
        ventricles = (np.square(outward).sum(-1) < 1) & (grey + white < 0.3)
        distance = np.asarray(ndimage.distance_transform_edt(~ventricles, sampling=2), np.float32)
        return cls(t1, grey, white, distance, np.linalg.inv(affine))


def smooth_noise(shape: tuple[int, ...], rng: np.random.Generator, knots: int = 5) -> Field:
    """A field that wanders gently round zero, with a deviation of about one at its knots."""
    field = rng.normal(size=(knots,) * len(shape))
    for length in shape:
        hats = np.maximum(0, 1 - np.abs(np.linspace(0, knots - 1, length) - np.arange(knots)[:, None]))
        field = np.tensordot(field, hats, (0, 0))
    return field


def draw_wear(age: float, rng: np.random.Generator) -> float:
    """How old a brain looks, from about 0 to 1."""
    return (age + rng.normal(0, _PACE_YEARS) - AGES[0]) / (AGES[1] - AGES[0])


def synthetic_brain(template: Template, wear: float, points_mm: Field, rng: np.random.Generator) -> Field:
    """One person's T1 intensities, at points (X, Y, Z, 3) in MNI space."""
    thinning = 0.45 * wear * template.grey * (1 - template.white) * (1.3 - template.grey)
    tissue = template.t1 * (1 - thinning - 0.08 * wear * template.white)
    tissue += (_CSF - tissue) * np.clip((_WIDENING_MM * wear - template.ventricle_distance_mm) / 2 + 0.5, 0, 1)

    pose = Rotation.from_rotvec(rng.normal(0, 0.04, 3)).as_matrix() * rng.normal(1, 0.03, 3)
    points = (points_mm - _CENTRE_MM) @ pose + _CENTRE_MM + rng.normal(0, 3, 3)
    points += 1.5 * np.stack([smooth_noise(points.shape[:3], rng) for _ in range(3)], axis=-1)
    voxels = apply_affine(template.to_voxels, points)
    return np.asarray(ndimage.map_coordinates(tissue, np.moveaxis(voxels, -1, 0), order=1)).clip(0)
