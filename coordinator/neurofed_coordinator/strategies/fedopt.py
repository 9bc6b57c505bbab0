"""FedAdam and FedYogi (Reddi et al. 2021, arXiv:2003.00295, algorithm 2). As there, no bias is corrected."""

from dataclasses import dataclass

import numpy as np

from neurofed_common.strategies import Adaptive
from neurofed_coordinator.strategies.base import Arrays, Strategy


@dataclass(frozen=True)
class FedOpt(Strategy):
    settings: Adaptive

    def step(self, state: Arrays, weights: Arrays, mean: Arrays) -> tuple[Arrays, Arrays]:
        given, moments, moved = self.settings, Arrays(), Arrays()
        for name, weight in weights.items():
            update = mean[name] - weight
            first, second = state.get(f"{name}.first", 0), state.get(f"{name}.second", given.tau**2)
            excess = second - update**2
            first = given.beta1 * first + (1 - given.beta1) * update
            second = second - (1 - given.beta2) * (update**2 * np.sign(excess) if given.name == "fedyogi" else excess)
            moments |= {f"{name}.first": first, f"{name}.second": second}
            moved[name] = weight + given.learning_rate * first / (np.sqrt(second) + given.tau)
        return moments, moved
