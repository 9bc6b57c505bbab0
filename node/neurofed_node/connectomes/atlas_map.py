"""A map from one atlas to another, and its file."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np

from neurofed_common.errors import NeuroFedError
from neurofed_common.regions import MapNotes, codes, read_map_file
from neurofed_common.tensors import Array, Tensors
from neurofed_common.weights import Noted, save_weights
from neurofed_node.connectomes.connectome import Connectome
from neurofed_node.connectomes.features import log_edges, unit_diagonal
from neurofed_node.connectomes.tables import Matrix


@dataclass(frozen=True)
class AtlasMap:
    """`weights` is source × target. A regression map has more tensors, which regression.py explains."""

    notes: MapNotes
    arrays: dict[str, Array]

    def __post_init__(self) -> None:
        if np.shape(self.arrays.get("weights", ())) != (len(self.notes.source_regions), len(self.notes.target_regions)):
            raise NeuroFedError(
                f"The map from {self.notes.source} has weights that do not fit its regions. Make it again."
            )

    @classmethod
    def of(cls, file: Noted, what: object) -> Self:
        return cls(MapNotes.of(file.notes, what), file.tensors.arrays())

    @classmethod
    def load(cls, path: Path) -> Self:
        return cls.of(read_map_file(path), path)

    def save(self, path: Path) -> None:
        save_weights(path, Tensors.pack(self.arrays), self.notes.model_dump(mode="json"))

    @cached_property
    def source_codes(self) -> tuple[int, ...]:
        return codes(self.notes.source_regions)

    def _completed(self, connectome: Connectome) -> Matrix:
        """A missing region is predicted from the others, as the reference cohort relates them."""
        matrix, present, usual = connectome.matrix, connectome.present, self.arrays.get("source_mean")
        if usual is None or present.all():
            return matrix
        within = usual[np.ix_(present, present)]
        guess = np.linalg.solve(within + 0.03 * np.eye(len(within), dtype=np.float32), usual[present])
        guess[:, present] = np.eye(len(within))
        return unit_diagonal(usual + guess.T @ (matrix[np.ix_(present, present)] - within) @ guess)

    def _through(self, matrix: Matrix, weights: str, residual: str) -> Matrix:
        return np.asarray(self.arrays[weights].T @ matrix @ self.arrays[weights] + self.arrays.get(residual, 0))

    def apply(self, connectome: Connectome) -> Matrix:
        """The best guess at a connectome in the target atlas. It must be on the source's regions."""
        if connectome.structural and "residual" in self.arrays:
            raise NeuroFedError("A regression map is for functional connectomes. Use a transport or an overlap map.")
        matrix = self._completed(connectome)
        if self.notes.rank and self.notes.rank < len(matrix):
            spectrum, basis = np.linalg.eigh(matrix)
            kept = np.argsort(np.abs(spectrum))[-self.notes.rank :]
            matrix = (basis[:, kept] * spectrum[kept]) @ basis[:, kept].T
        mapped = self._through(matrix, "weights", "residual")
        return (mapped - np.diag(mapped.diagonal())).clip(0) if connectome.structural else unit_diagonal(mapped)

    def uncalibrated_log_edges(self, connectome: Connectome) -> Matrix:
        return log_edges(unit_diagonal(self._through(self._completed(connectome), "rotation", "rotation_residual")))

    def log_edges(self, connectome: Connectome) -> Matrix:
        """Features that a model can learn from as if they had been measured in the target atlas."""
        if "rotation" not in self.arrays:
            return log_edges(self.apply(connectome))
        return np.asarray(self.arrays["gain"] * self.uncalibrated_log_edges(connectome) + self.arrays["offset"])
