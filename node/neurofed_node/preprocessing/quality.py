"""A score for each scan, and the tests that it must pass. docs/preprocessing.md has the range of real scans."""

import functools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from neurofed_common.grid import Grid
from neurofed_node.anatomy.grid import coarsen
from neurofed_node.anatomy.volume import Voxels
from neurofed_node.preprocessing.template import template

MEASURES = {  # each with the way that it is shown
    "brain_ml": "{:.0f} mL",
    "stretch": "stretch {:.2f}",
    "missing": "{:.1%} missing",
    "noise": "noise {:.2f}",
    "sharpness": "sharpness {:.2f}",
    "patchiness": "patchiness {:.2f}",
}
LARGEST_BRAIN_ML = 2200
_SMALLEST_BRAIN_ML = 500
_GRID = Grid(2.8, (56, 65, 60))
_BLOCK = 10  # voxels a side, within which the grain of an image is measured


class Judgement(NamedTuple):
    score: float
    measures: dict[str, float]
    failure: str | None


class _Regions(NamedTuple):
    reference: Voxels
    brain: NDArray[np.bool_]
    core: NDArray[np.bool_]  # away from the edge, where brains differ most
    white: NDArray[np.bool_]


@functools.cache
def _regions() -> _Regions:
    reference = template(_GRID).data
    brain = reference > 0.15 * reference.max()
    white = ndimage.binary_erosion(reference > 1.15 * np.median(reference[brain]))
    return _Regions(reference, brain, ndimage.binary_erosion(brain, iterations=2), white)


def _correlation(one: Voxels, other: Voxels) -> float:
    return float(np.corrcoef(one, other)[0, 1]) if np.ptp(one) and np.ptp(other) else 0.0


def _missing(data: Voxels) -> float:
    core = data[_regions().core]
    return float(np.mean(core <= 0.02 * np.median(core)))


def _verdict(score: float, measures: dict[str, float], failures: dict[str, bool]) -> Judgement:
    reasons = [reason for reason, failed in failures.items() if failed]
    rounded = {name: round(float(value), 3) for name, value in measures.items()}
    return Judgement(round(score, 3), rounded, reasons[0] if reasons else None)


def alignment(data: Voxels, grid: Grid) -> float:
    """The correlation with the template, inside its brain. Over the whole grid, any blob would score well."""
    reference, brain, *_ = _regions()
    return _correlation(coarsen(data, grid, _GRID)[brain], reference[brain])


def judge_t1w(data: Voxels, grid: Grid, from_template: NDArray[np.float64], brain_ml: float) -> Judgement:
    data, (_, _, core, white) = coarsen(data, grid, _GRID), _regions()
    score, smooth = alignment(data, _GRID), ndimage.gaussian_filter(data, 1)
    grain, tiny = data - smooth, np.finfo(np.float32).tiny
    scales = np.linalg.svd(from_template[:3, :3], compute_uv=False)
    weight, energy = (ndimage.uniform_filter(field.astype(np.float32), _BLOCK) for field in (core, core * grain**2))
    local = np.sqrt(energy[weight > 0.6].clip(0) / weight[weight > 0.6])
    white_grain = np.median(np.abs(grain[white] - np.median(grain[white]))) / 0.6745
    found = {
        "brain_ml": brain_ml,
        "stretch": scales[0] / scales[-1],
        "missing": _missing(data),
        "noise": min(99, white_grain / max(data[white].mean() - data[core].mean(), 1)),
        "sharpness": grain[core].std() / ((smooth - ndimage.gaussian_filter(data, 2))[core].std() + tiny),
        "patchiness": local.max() / max(np.median(local), 1),
    }
    blank = f"{found['missing']:.0%} of the brain is blank or outside the scan"
    return _verdict(
        score,
        found,
        {
            blank: found["missing"] > 0.05,
            f"it matches the template poorly (score {score:.2f}): "
            "look for a wrong orientation, another contrast than T1w, or a cut-off brain": score < 0.48,
            f"{blank}, though the rest is aligned": found["missing"] > 0.03,
            f"its brain would hold {brain_ml:.0f} mL: check the voxel sizes in its header": not (
                _SMALLEST_BRAIN_ML <= brain_ml <= LARGEST_BRAIN_ML
            ),
            "it had to be stretched far more along one axis: check the voxel sizes in its header": found["stretch"]
            > 1.4,
            "noise or motion hides the difference between grey and white matter": found["noise"] > 0.42,
            "it is too blurred to show the cortex": found["sharpness"] < 0.8,
            "one part of the brain is far noisier than the rest": found["patchiness"] > 2.4,
        },
    )


def judge_contrast(data: Voxels, t1w: Voxels, grid: Grid) -> Judgement:
    """The score is how well the T1w's intensity predicts this contrast's fine detail, by whatever rule."""
    data, guide, core = coarsen(data, grid, _GRID), coarsen(t1w, grid, _GRID), _regions().core
    tissue = np.digitize(guide, np.quantile(guide[core], np.linspace(0, 1, 33)[1:-1]))
    means = np.bincount(tissue[core], data[core], 32) / np.bincount(tissue[core], minlength=32).clip(1)
    details = (
        (image - ndimage.gaussian_filter(image, 1.5))[core] for image in (means[tissue].astype(np.float32), data)
    )
    score, missing = _correlation(*details), _missing(data)
    failures = {
        f"{missing:.0%} of the brain is blank or outside the scan": missing > 0.1,
        f"it does not line up with the T1w (score {score:.2f})": score < 0.3,
    }
    return _verdict(score, {"missing": missing}, failures)
