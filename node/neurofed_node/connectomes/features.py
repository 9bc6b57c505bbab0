"""From a connectome to the vector that a model sees: one value for each edge of the upper triangle."""

import functools

import numpy as np
from numpy.typing import NDArray

from neurofed_node.connectomes.tables import Matrix

_SHRINKAGE = 0.3  # towards the identity. A scan has fewer time points than regions, so its matrix is singular


@functools.cache
def _upper(regions: int) -> NDArray[np.intp]:
    return np.flatnonzero(np.triu(np.ones((regions, regions), bool), 1))


def edges(matrix: Matrix) -> Matrix:
    return matrix.take(_upper(len(matrix)))


def unit_diagonal(matrix: Matrix) -> Matrix:
    spread = np.sqrt(matrix.diagonal().clip(1e-12))
    scaled = (matrix / spread / spread[:, None]).clip(-1, 1)
    np.fill_diagonal(scaled, 1)
    return np.asarray(scaled)


def log_edges(correlations: Matrix) -> Matrix:
    """The matrix logarithm takes out what an edge owes to all the others, and predicts better than r does."""
    spectrum, basis = np.linalg.eigh(correlations)
    return edges((basis * np.log((1 - _SHRINKAGE) * spectrum.clip(0) + _SHRINKAGE)) @ basis.T)


def structural_edges(weights: Matrix) -> Matrix:
    """Streamline counts span orders of magnitude, and their total depends on the pipeline."""
    values = edges(weights)
    return np.log1p(100 * values / (values.mean() or 1)) / np.float32(np.log(100))
