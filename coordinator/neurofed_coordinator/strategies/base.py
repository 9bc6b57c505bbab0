"""What a strategy is. With nothing overridden, it is FedAvg (McMahan et al. 2017, arXiv:1602.05629)."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from neurofed_common.tensors import Array, Layout, Tensors

Arrays = dict[str, Array]


class Update(NamedTuple):
    """One site's answer in a round. Its tensors are on disk, and have been checked."""

    path: Path
    layout: Layout
    weight: int  # the site's training scans, or 1 with `weighting: equal`
    loss: float = 0  # for q-FedAvg: of the model that the site was sent, on its training people

    def arrays(self) -> Arrays:
        """Mapped from the disk."""
        return Tensors.from_file(self.layout, self.path).arrays()


class Strategy:
    """Keeps nothing between calls: whatever it must remember goes into `state`, which is saved with each round."""

    def step(self, state: Arrays, weights: Arrays, mean: Arrays) -> tuple[Arrays, Arrays]:
        """The next state and weights, from the weights that the sites were sent and the mean of what came back.

        Both hold only what is trained by gradient. Buffers, such as BatchNorm's statistics, always take the mean.
        The state is empty in the first round.
        """
        return state, mean


class FoldingStrategy(Strategy):
    """One that needs each site's own update, and so cannot work under secure aggregation."""

    def fold(self, weights: Arrays, updates: Sequence[Update]) -> Tensors:
        """Every tensor, in place of the weighted mean. The updates are in the order of the sites' names."""
        raise NotImplementedError
