"""Ridge regression across sites. In each round a site fits the shared model's residuals, and the fits are averaged.

Solving it exactly would take repeated products with XᵀX, which give away whole scans.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from neurofed_common.grid import Grid
from neurofed_common.plan_parts import Input, Label
from neurofed_common.tensors import Array, Tensors
from neurofed_node.anatomy.grid import coarsen
from neurofed_node.outputs import Floats, Targets, spans
from neurofed_node.training.learner import Progress

Features = Callable[[Path], NDArray[Any]]

_VOXEL_MM = 4
_PENALTIES = np.logspace(-3, 3, 25)  # in units of the kernel's mean eigenvalue


class _Solver:
    """Ridge on one set of scans, with the penalty that has the lowest leave-one-out error for `wanted`.

    Later residuals could not choose it: the shared model has seen the scan that is left out.
    """

    def __init__(self, features: NDArray[np.float32], wanted: Floats) -> None:
        self._mean = features.mean(0)
        self._centred = centred = features - self._mean
        wide = len(centred) <= centred.shape[1]
        spectrum, basis = np.linalg.eigh((centred @ centred.T if wide else centred.T @ centred).astype(float))
        kept = spectrum > 1e-6 * spectrum.max()
        self._spectrum = spectrum = spectrum[kept]
        self._basis = basis = basis[:, kept] if wide else centred @ basis[:, kept] / np.sqrt(spectrum)
        wanted = wanted - wanted.mean(0)
        along, leverage = basis.T @ wanted, np.square(basis)

        def error(penalty: float) -> float:
            shrink = spectrum / (spectrum + penalty)
            missed = wanted - basis @ (shrink[:, None] * along)
            return float(np.square(missed / (1 - leverage @ shrink - 1 / len(wanted))[:, None]).mean())

        self._penalty = min(_PENALTIES * (spectrum.sum() / len(wanted)), key=error)

    def fit(self, residuals: Floats) -> tuple[Floats, Floats]:
        """Weights (outputs, features) and biases."""
        centre = residuals.mean(0)
        along = self._basis.T @ (residuals - centre) / (self._spectrum + self._penalty)[:, None]
        weights = (self._basis @ along).T.astype(np.float32) @ self._centred
        return weights, centre - weights @ self._mean


class Ridge:
    def __init__(self, labels: Sequence[Label], width: int, features: Features) -> None:
        self._labels, self._read = labels, features
        outputs = sum(label.outputs for label in labels)
        self._model = Tensors.pack(
            {"weight": np.zeros((outputs, width), np.float32), "bias": np.zeros(outputs, np.float32)}
        )
        self._rows: dict[Path, NDArray[np.float32]] = {}
        self._solver: tuple[int, _Solver] | None = None  # one label's: each holds a copy of the features

    @classmethod
    def for_scans(cls, labels: Sequence[Label], scans: Input) -> Self:
        """Voxels are averaged to 4 mm, unless they are larger, and smoothed by one voxel."""
        from scipy import ndimage

        grid, voxel_mm = scans.grid, max(scans.voxel_mm, _VOXEL_MM)
        x, y, z = (math.ceil(round(side * grid.voxel_mm / voxel_mm, 6)) for side in grid.shape)

        def features(path: Path) -> NDArray[Any]:
            channels = [
                coarsen(channel - channel.min(), grid, Grid(voxel_mm, (x, y, z)))
                for channel in np.load(path).astype(np.float32)
            ]
            return ndimage.gaussian_filter(np.stack(channels), (0, 1, 1, 1)).ravel()

        return cls(labels, len(scans.modality) * x * y * z, features)

    def weights(self) -> Tensors:
        return Tensors.pack(self._model.arrays())

    def load(self, weights: Tensors) -> None:
        self._model.layout.require_same(weights.layout)
        self._model = Tensors.pack(weights.arrays())

    def start_from(self, weights: Tensors, keep_head: bool) -> None:
        self.load(weights)

    def features(self, inputs: Sequence[Path]) -> NDArray[np.float32]:
        for path in inputs:
            if path not in self._rows:
                self._rows[path] = self._read(path).astype(np.float32)
        return np.stack([self._rows[path] for path in inputs])

    def substitute(self, features: Mapping[Path, Array]) -> None:
        self._rows |= features

    def predict(self, inputs: Sequence[Path], progress: Progress) -> Floats:
        model = self._model.arrays()
        return np.asarray(self.features(inputs) @ model["weight"].T + model["bias"], float)

    def train(self, inputs: Sequence[Path], targets: Targets, number: int, rate: float, progress: Progress) -> Floats:
        """Returns one loss: the mean absolute residual before the fit."""
        before, model, losses = self.predict(inputs, progress), self._model.arrays(), []
        for index, (label, span) in enumerate(zip(self._labels, spans(self._labels), strict=True)):
            if not len(rows := np.flatnonzero(targets.weights[:, index])):
                continue
            wanted, weights = (part[rows, index, None] for part in targets)
            if label.classes:  # its expected value is the class's chance over its share, less one
                wanted = (wanted == np.arange(label.outputs)) * weights * label.outputs - 1
            residuals, paths = wanted - before[rows, span], [inputs[row] for row in rows.tolist()]
            if not self._solver or self._solver[0] != index:
                self._solver = index, _Solver(self.features(paths), wanted)
            for name, step in zip(("weight", "bias"), self._solver[1].fit(residuals), strict=True):
                model[name][span] += step
            losses.append(np.abs(residuals).mean())
            progress((index + 1) / len(self._labels))
        return np.array([np.mean(losses)])
