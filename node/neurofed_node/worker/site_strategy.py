"""What a strategy asks of a site, around the training of one round."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from neurofed_common import extras, strategies
from neurofed_common.plan import Plan
from neurofed_common.tensors import Tensors
from neurofed_common.v1.task_pb2 import Task
from neurofed_node.outputs import Targets
from neurofed_node.worker.own_state import OwnState

if TYPE_CHECKING:
    from neurofed_node.training.trainer import Trainer


class SiteStrategy:
    """With FedBN (Li et al. 2021, arXiv:2102.07623), a site trains and predicts with BatchNorm layers of its own."""

    def __init__(self, plan: Plan, trainer: "Trainer", folder: Path, arm: int) -> None:
        self._plan, self._trainer = plan, trainer
        self._local = trainer.batch_norm_names() if plan.training.batch_norm == "local" else []
        self._layers, self._controls = OwnState(folder, "layers", arm), OwnState(folder, "controls", arm)

    def first_weights(self) -> Tensors:
        weights = self._trainer.weights()
        if not isinstance(self._plan.strategy, strategies.Controlled):
            return weights
        arrays = weights.arrays()
        return extras.joined(
            weights, extras.CONTROLS, {n: np.zeros_like(arrays[n]) for n in self._trainer.parameters()}
        )

    def own_model(self, shared: Tensors, after_round: int) -> Tensors:
        weights, layers = extras.without(shared), self._layers.after(after_round) if self._local else None
        return weights.overlaid(layers) if layers else weights

    def begin(self, shared: Tensors, number: int, inputs: Sequence[Path], targets: Targets) -> float:
        """Once the trainer has `own_model`. Returns that model's loss, if the strategy needs it."""
        from neurofed_node.training import drift  # importing torch takes seconds

        trainer = self._trainer
        trainer.freeze_statistics(0 < self._plan.frozen_from <= number)
        match self._plan.strategy:
            case strategies.Proximal(mu=mu):
                trainer.correct = drift.Pull(trainer.parameters(), mu)
            case strategies.Controlled():
                controls = Tensors.pack(extras.group(shared, extras.CONTROLS))
                trainer.correct = drift.Controls(trainer.parameters(), controls, self._controls.after(number - 1))
            case strategies.Fair():
                return trainer.mean_loss(inputs, targets)
        return 0

    def finish(self, shared: Tensors, task: Task.Train) -> Tensors:
        """Save what stays here, and return what is sent."""
        from neurofed_node.training import drift

        update = self._trainer.weights()
        if self._local:
            sent, trained, before = shared.arrays(), update.arrays(), self._layers.after(task.round - 1)
            self._layers.save(task.round, Tensors.pack({name: trained[name] for name in self._local}), task.best_round)
            # Sent as this round's change, so the shared layers follow the sites' mean, for places that have none.
            parameters = self._trainer.parameters()
            for name, began in (before.arrays() if before else {}).items():
                if name in parameters:
                    trained[name] += sent[name] - began
        if isinstance(self._trainer.correct, drift.Controls):
            self._controls.save(task.round, own := self._trainer.correct.own())
            update = extras.joined(update, extras.CONTROLS, own.arrays())
        return update
