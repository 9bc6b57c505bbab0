"""The default map: ridge regression from one atlas's signals to another's.

`weights` and `residual` give the best guess at a connectome, WᵀCW + S. That guess is shrunk towards the mean, so a
model trained on it misjudges true connectomes. For training there is a second map, `rotation`, which turns the
source's canonical components into the target's without shrinking any. Its log edges are then calibrated against
the true ones: by a mean and a slope for each edge, and by a regression on their leading `modes`.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from neurofed_common.tensors import Array
from neurofed_node.connectomes.tables import Matrix

Pair = tuple[Matrix, Matrix]  # one scan's z-scored signals in the source atlas and in the target

_PENALTY = 0.03  # of a region's variance
_MODES = 100
_MODE_PENALTY = 0.2  # of a mode's mean variance


def _moments(pairs: Sequence[Pair]) -> tuple[NDArray[np.float64], ...]:
    """Each person weighs the same, however long the scan."""
    sums = [np.zeros((pairs[0][one].shape[1], pairs[0][other].shape[1])) for one, other in ((0, 0), (0, 1), (1, 1))]
    for source, target in pairs:
        for total, product in zip(sums, (source.T @ source, source.T @ target, target.T @ target), strict=True):
            total += product / (len(source) * len(pairs))
    return tuple(sums)


def _power(covariance: NDArray[np.float64], exponent: float) -> NDArray[np.float64]:
    spectrum, basis = np.linalg.eigh(covariance)
    return np.asarray((basis * (spectrum.clip(0) + _PENALTY) ** exponent) @ basis.T)


def fit_regression(pairs: Sequence[Pair]) -> dict[str, Array]:
    source, cross, target = _moments(pairs)
    weights = np.linalg.solve(source + _PENALTY * np.eye(len(source)), cross)
    whitening = _power(source, -0.5)
    left, _, right = np.linalg.svd(whitening @ cross @ _power(target, -0.5), full_matrices=False)
    rotation = whitening @ left @ right @ _power(target, 0.5)
    arrays = {
        "weights": weights,
        "residual": target - weights.T @ cross - cross.T @ weights + weights.T @ source @ weights,
        "rotation": rotation,
        "rotation_residual": target - rotation.T @ source @ rotation,
        "source_mean": source,
    }
    return {name: array.astype(np.float32) for name, array in arrays.items()}


def fit_calibration(mapped: Matrix, true: Matrix) -> dict[str, Array]:
    """From the reference people's log edges, (people, edges) each."""
    means = mapped.mean(0), true.mean(0)
    mapped, true = mapped - means[0], true - means[1]
    products, squares = (mapped * true).sum(0), np.square(mapped).sum(0).clip(1e-12)
    slopes = (products / squares + products.sum() / squares.sum()) / 2  # halfway to the one slope of all edges
    variances, people = np.linalg.eigh(mapped @ mapped.T)
    kept = slice(-min(_MODES, len(mapped) - 1), None)
    shrunk = people[:, kept] / np.sqrt(variances[kept] + _MODE_PENALTY * variances.mean())
    modes = np.stack([shrunk.T @ mapped, shrunk.T @ (true - slopes * mapped)])
    return {"calibration": np.stack([*means, slopes]), "modes": modes.astype(np.float16)}
