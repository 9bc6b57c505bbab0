"""A strategy of a lab's own: momentum, on a mean update that is first shortened to a limit.

Install this folder beside the coordinator, and name it in a plan:

    strategy: {name: "plugin:clipped", limit: 0.5}
"""

from dataclasses import dataclass

import numpy as np

from neurofed_coordinator.strategies import Arrays, Strategy


@dataclass(frozen=True)
class Clipped(Strategy):
    limit: float = 1.0
    momentum: float = 0.5

    def __post_init__(self) -> None:
        if self.limit <= 0:
            raise ValueError("limit must be above 0")

    def step(self, state: Arrays, weights: Arrays, mean: Arrays) -> tuple[Arrays, Arrays]:
        """`state` is saved with every round, so the strategy survives a restart."""
        update = {name: mean[name] - weights[name] for name in weights}
        length = np.sqrt(sum(np.square(part).sum() for part in update.values()))
        share = self.limit / max(length, self.limit)
        velocity = {name: self.momentum * state.get(name, 0) + share * part for name, part in update.items()}
        return velocity, {name: weights[name] + velocity[name] for name in weights}
