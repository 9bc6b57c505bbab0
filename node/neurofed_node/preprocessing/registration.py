"""A brain to the template by 12 parameters, and another contrast to its T1w by 6.

Each returns the matrix that takes the fixed image's millimetres to the moving one's.
"""

import itertools
from collections.abc import Sequence

import numpy as np
import SimpleITK as sitk
from nibabel.affines import apply_affine, from_matvec
from scipy import ndimage
from scipy.spatial.transform import Rotation

from neurofed_common.grid import Grid
from neurofed_node.anatomy.volume import Affine, Volume
from neurofed_node.preprocessing.itk import shrunk, to_image
from neurofed_node.preprocessing.template import template

_TEMPLATE = Grid(2.5, (72, 84, 72))
_AFFINE_LEVELS_MM = (10, 5)
_RIGID_LEVELS_MM = (8, 4)
# First guesses of the nod, the tilt and the turn. Heads lie nodded far more than anything else.
_POSES_DEGREES = list(itertools.product((0, -20, 20, -40, 40), (0,), (0, -20, 20)))


def _blurred(image: sitk.Image, voxel_mm: float) -> sitk.Image:
    smooth: sitk.Image = sitk.SmoothingRecursiveGaussian(shrunk(image, voxel_mm / 2), 0.4 * voxel_mm)
    return smooth


def _fit(
    method: sitk.ImageRegistrationMethod,
    fixed: Volume,
    moving: Volume,
    starts: Sequence[sitk.Transform],
    levels_mm: Sequence[float],
) -> Affine:
    """Coarse to fine, from the best of the starts. Every voxel is sampled, so the result repeats."""
    images = to_image(fixed), to_image(moving)
    method.SetInterpolator(sitk.sitkLinear)
    method.SetMetricUseFixedImageGradientFilter(False)
    method.SetOptimizerScalesFromPhysicalShift()
    for voxel_mm in levels_mm:
        pair = shrunk(_blurred(images[0], voxel_mm), voxel_mm), _blurred(images[1], voxel_mm)

        def cost(start: sitk.Transform, pair: tuple[sitk.Image, sitk.Image] = pair) -> float:
            method.SetInitialTransform(start)
            try:
                return float(method.MetricEvaluate(*pair))
            except RuntimeError:  # the images do not overlap
                return np.inf

        starts = [min(starts, key=cost) if len(starts) > 1 else starts[0]]
        method.SetInitialTransform(starts[0], inPlace=True)
        method.SetOptimizerAsRegularStepGradientDescent(voxel_mm / 3, 0.05, 60, 0.6, 1e-9)
        method.Execute(*pair)
    origin, *axes = (np.array(starts[0].TransformPoint(point)) for point in [(0, 0, 0), *np.eye(3).tolist()])
    return np.asarray(from_matvec((np.array(axes) - origin).T, origin))


def _centre_mm(volume: Volume) -> Affine:
    tissue = volume.data > volume.data[volume.data > 0].mean() / 4
    return np.asarray(apply_affine(volume.affine, ndimage.center_of_mass(tissue)))


def to_template(brain: Volume) -> Affine:
    fixed = template(_TEMPLATE)
    own_ml, template_ml = (np.count_nonzero(volume.data) * volume.voxel_ml for volume in (brain, fixed))
    size, centre = (own_ml / template_ml) ** (1 / 3), _centre_mm(fixed)
    shift = (_centre_mm(brain) - centre).tolist()
    poses = Rotation.from_euler("xyz", _POSES_DEGREES, degrees=True).as_matrix()
    starts = [sitk.AffineTransform((size * pose).ravel().tolist(), shift, centre.tolist()) for pose in poses]
    method = sitk.ImageRegistrationMethod()
    method.SetMetricAsCorrelation()
    return _fit(method, fixed, brain, starts, _AFFINE_LEVELS_MM)


def to_t1w(brain: Volume, other: Volume) -> Affine:
    """The scanner's own coordinates are the first guess, and the centres of the two the second."""
    centre = _centre_mm(brain)
    shifts = np.zeros(3), _centre_mm(other) - centre
    starts = [sitk.Euler3DTransform(centre.tolist(), 0, 0, 0, shift.tolist()) for shift in shifts]
    method = sitk.ImageRegistrationMethod()
    method.SetMetricAsMattesMutualInformation(32)
    method.SetMetricFixedMask(to_image(brain) > 0)
    return _fit(method, brain, other, starts, _RIGID_LEVELS_MM)
