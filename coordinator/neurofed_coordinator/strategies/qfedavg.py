"""q-FedAvg (Li et al. 2020, arXiv:1905.10497, algorithm 2).

With F a site's loss and Δ = L(w − its weights): w ← w − ΣF^q Δ / Σ(qF^(q−1)‖Δ‖² + LF^q). The paper draws sites in
proportion to their size. Here all take part, so each term has its site's weight.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from neurofed_common.strategies import Fair
from neurofed_common.tensors import Tensors
from neurofed_coordinator.average import weighted_mean
from neurofed_coordinator.strategies.base import Arrays, FoldingStrategy, Update

_LEAST_LOSS = 1e-4  # a site rounds a smaller one to 0


@dataclass(frozen=True)
class QFedAvg(FoldingStrategy):
    settings: Fair

    def fold(self, weights: Arrays, updates: Sequence[Update]) -> Tensors:
        q, lipschitz = self.settings.q, self.settings.lipschitz
        folded = weighted_mean(updates[0].layout, [(update.path, update.weight) for update in updates])
        highest = max(_LEAST_LOSS, *(update.loss for update in updates))  # it cancels, and keeps the powers finite
        total, curvature = {name: np.zeros(weight.shape) for name, weight in weights.items()}, 0.0
        for update in updates:
            loss, theirs = max(_LEAST_LOSS, update.loss), update.arrays()
            share, length = update.weight * (loss / highest) ** q, 0.0
            for name, weight in weights.items():
                delta = lipschitz * (weight.astype(float) - theirs[name])
                total[name] += share * delta
                length += np.square(delta).sum()
            curvature += share * (q * length / loss + lipschitz)
        arrays = folded.arrays()
        for name, weight in weights.items():
            arrays[name][...] = weight - total[name] / curvature
        return folded
