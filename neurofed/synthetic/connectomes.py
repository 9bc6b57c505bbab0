"""Synthetic connectomes. Hidden sources mix into each atlas's regions, and hidden factors set how the sources couple.

The same factors make the phenotypes, so that phenotypes are related, as they are in people.
"""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from neurofed_node.connectomes.tables import Table, write_table
from neurofed_node.datasets.bids import Scan
from neurofed_node.datasets.dataset import DESCRIPTION_FILE, SYNTHETIC_KEYWORD
from neurofed_node.prediction_table import write_table as write_people

PHENOTYPES = 24
_SOURCES, _TIME_POINTS = 60, 120
_FACTORS, _NUISANCES = 6, 30  # the second kind shows in connectomes, and in no phenotype
_COUPLING = 0.014
_GAP_SHARE = 0.2


class SyntheticPeople:
    """Everyone comes from one world, whatever folder they are written to."""

    def __init__(self) -> None:
        rng = np.random.default_rng(0)
        self._base = np.eye(_SOURCES) + rng.normal(0, 0.1, (_SOURCES, _SOURCES))
        self._effects = rng.normal(0, _COUPLING, (_FACTORS + _NUISANCES, _SOURCES, _SOURCES))
        loadings = rng.normal(size=(PHENOTYPES + 1, _FACTORS))
        self._loadings = loadings / np.linalg.norm(loadings, axis=1, keepdims=True)

    @staticmethod
    def _mixing(regions: int) -> np.ndarray:
        """Sources and regions lie on a ring, and a region sees the sources near it."""
        places = np.sort(np.random.default_rng(regions).normal(np.arange(regions), 0.2)) / regions
        distance = (np.arange(_SOURCES)[:, None] / _SOURCES - places + 0.5) % 1 - 0.5
        weights = np.exp(-0.5 * (distance * regions / 0.5) ** 2)
        return np.asarray(weights / np.linalg.norm(weights, axis=0))

    def write(self, root: Path, numbers: Sequence[int], atlases: Mapping[str, int]) -> Path:
        """The people with these numbers, in atlases with these many regions. The table has age, and p01 to p24."""
        scans, rows = [Scan(f"sub-{number:05}") for number in numbers], []
        mixings = {name: self._mixing(regions) for name, regions in atlases.items()}
        for scan, number in zip(scans, numbers, strict=True):
            rng = np.random.default_rng([1, number])
            factors = rng.normal(size=len(self._effects))
            traits = self._loadings @ factors[:_FACTORS] + rng.normal(0, 0.6, len(self._loadings))
            gaps = rng.random(PHENOTYPES) < _GAP_SHARE
            rows.append(
                [
                    round(50 + 9 * traits[0], 1),
                    *(None if gap else round(t, 3) for t, gap in zip(traits[1:], gaps, strict=True)),
                ]
            )
            sources = rng.normal(size=(_TIME_POINTS, _SOURCES)) @ (self._base + np.tensordot(factors, self._effects, 1))
            scan.folder(root, "func").mkdir(parents=True, exist_ok=True)
            for name, mixing in mixings.items():
                noise = np.random.default_rng([2, number, mixing.shape[1]]).normal(
                    0, 0.3, (_TIME_POINTS, mixing.shape[1])
                )
                path = scan.folder(root, "func") / f"{scan.stem}_task-rest_atlas-{name}_timeseries.tsv"
                write_table(path, Table((sources @ mixing + noise).round(2), None))
        names = ["age", *(f"p{index + 1:02}" for index in range(PHENOTYPES))]
        write_people(root / "participants.tsv", scans, dict(zip(names, zip(*rows, strict=True), strict=True)))
        description = {
            "Name": f"Synthetic NeuroFed connectomes: {root.name}",
            "BIDSVersion": "1.10.0",
            "Keywords": [SYNTHETIC_KEYWORD],
        }
        (root / DESCRIPTION_FILE).write_text(json.dumps(description | {"DatasetType": "derivative"}, indent=2))
        return root
