"""The default map: ridge regression from one atlas's signals to another's.

`weights` and `residual` give the best guess at a connectome, WᵀCW + S. That guess is shrunk towards the mean, so a
model trained on it misjudges true connectomes. For training there is a second map, `rotation`, which turns the
source's canonical components into the target's without shrinking any. A `gain` and an `offset` then give its
log edges the spread and the mean of the true ones.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from neurofed_common.tensors import Array
from neurofed_node.connectomes.tables import Matrix

Pair = tuple[Matrix, Matrix]  # one scan's z-scored signals in the source atlas and in the target

_PENALTY = 0.03  # of a region's variance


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
    """From the reference people's log edges, (people, edges) each.

    A regression on their leading modes would predict a little better, but those would show who the people are.
    """
    gain = np.sqrt(true.var(0).sum() / mapped.var(0).sum())
    return {"gain": np.array([gain], np.float32), "offset": true.mean(0) - gain * mapped.mean(0)}
