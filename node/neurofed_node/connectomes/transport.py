"""The published map: optimal transport between each time point's activity in the two atlases (CAROT, FLECHA)."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from neurofed_node.connectomes.regression import Pair

Floats = NDArray[np.float64]

EPSILON = 0.01
RANK = 50
_TOLERANCE = 1e-3  # of the mass that is not where it should be
_MAX_ITERATIONS = 1000
_CHECK_EVERY = 10
_TINY = 1e-300


def _min_max(values: Floats, axis: int | None = None) -> Floats:
    values = values - values.min(axis, keepdims=True)
    return np.asarray(values / values.max(axis, keepdims=True).clip(_TINY))


def mean_plan(sources: Floats, targets: Floats, cost: Floats, epsilon: float, tolerance: float = _TOLERANCE) -> Floats:
    """Sinkhorn's iteration for every row's pair of distributions at once. POT takes one source at a time."""
    kernel, total, count = np.exp(-cost / epsilon), np.zeros(cost.shape), len(sources)
    right = np.ones_like(targets)
    for iteration in range(1, _MAX_ITERATIONS + 1):
        left = sources / (right @ kernel.T).clip(_TINY)
        arrived = left @ kernel
        if iteration % _CHECK_EVERY == 0:
            done = (np.abs(right * arrived - targets).sum(1) < tolerance) | (iteration == _MAX_ITERATIONS)
            total += left[done].T @ right[done]
            sources, targets, arrived = sources[~done], targets[~done], arrived[~done]
            if not len(sources):
                break
        right = targets / arrived.clip(_TINY)
    return np.asarray(kernel * total / count)


def columns_summing_to_one(weights: Floats) -> NDArray[np.float32]:
    return np.asarray(weights / weights.sum(0).clip(_TINY), np.float32)


def fit_transport(pairs: Sequence[Pair], epsilon: float, time_points: int) -> NDArray[np.float32]:
    """The mean plan settles long before every time point is used, so `time_points` are taken at even steps."""
    cost = 1 - _min_max(sum(source.T @ target / len(source) for source, target in pairs).astype(float))  # type: ignore[union-attr]
    activity = [np.concatenate(side).astype(float) for side in zip(*pairs, strict=True)]
    usable = np.flatnonzero(np.all([np.ptp(side, axis=1) > 0 for side in activity], 0))
    chosen = usable[np.unique(np.linspace(0, len(usable) - 1, time_points).astype(int))]
    sources, targets = (_min_max(side[chosen], 1) for side in activity)
    masses = (side / side.sum(1, keepdims=True) for side in (sources, targets))
    return columns_summing_to_one(mean_plan(*masses, cost, epsilon))  # type: ignore[call-arg]
