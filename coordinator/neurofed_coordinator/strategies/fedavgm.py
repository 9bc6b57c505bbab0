"""FedAvgM (Hsu et al. 2019, arXiv:1909.06335): v ← βv + Δ, and w ← w + ηv, where Δ is the mean update."""

from dataclasses import dataclass

from neurofed_common.strategies import Momentum
from neurofed_coordinator.strategies.base import Arrays, Strategy


@dataclass(frozen=True)
class FedAvgM(Strategy):
    settings: Momentum

    def step(self, state: Arrays, weights: Arrays, mean: Arrays) -> tuple[Arrays, Arrays]:
        momentum, rate = self.settings.momentum, self.settings.learning_rate
        velocity = {name: momentum * state.get(name, 0) + (mean[name] - weights[name]) for name in weights}
        return velocity, {name: weights[name] + rate * velocity[name] for name in weights}
