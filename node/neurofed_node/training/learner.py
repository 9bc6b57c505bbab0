"""What a site needs of a model, whether it is a network or ridge regression."""

import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Protocol

import numpy as np

from neurofed_common.plan import Plan
from neurofed_common.plan_parts import Input
from neurofed_common.preprocessing import Prepared
from neurofed_common.tensors import Array, Tensors
from neurofed_node.outputs import Floats, Targets

Progress = Callable[[float], None]


class Learner(Protocol):
    """Its inputs are files in the tensor cache."""

    def weights(self) -> Tensors:
        """The part that is trained."""

    def load(self, weights: Tensors) -> None:
        """The part that is trained."""

    def start_from(self, weights: Tensors, keep_head: bool) -> None:
        """A whole model, perhaps for other labels."""

    def features(self, inputs: Sequence[Path]) -> Array:
        """(scans, features), for a model that takes a table."""

    def substitute(self, features: Mapping[Path, Array]) -> None:
        """Use these from now on, as after ComBat."""

    def predict(self, inputs: Sequence[Path], progress: Progress) -> Floats:
        """(scans, outputs), before they are scaled to the labels' units."""

    def train(self, inputs: Sequence[Path], targets: Targets, number: int, rate: float, progress: Progress) -> Floats:
        """Train round `number`, and return the loss of each batch."""


def build_learner(plan: Plan, prepared: Prepared) -> Learner:
    edges = math.comb(len(prepared.regions), 2)
    if plan.model == "ridge":
        from neurofed_node.training.ridge import Ridge

        return (
            Ridge.for_scans(plan.labels, plan.input)
            if isinstance(plan.input, Input)
            else Ridge(plan.labels, edges, np.load)
        )
    from neurofed_node.training.trainer import Trainer  # importing torch takes seconds

    return Trainer(plan, edges=edges)
