"""A network on this machine's best device, with weights that come and go as `Tensors`."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from neurofed_common.plan import Plan
from neurofed_common.tensors import Tensors
from neurofed_node.models import build_network
from neurofed_node.training import batches
from neurofed_node.training.exchange import from_torch, into_torch
from neurofed_node.training.precision import Compute

Progress = Callable[[float], None]


class Predictor:
    def __init__(self, plan: Plan, compute: Compute | None = None) -> None:
        self.plan = plan
        self.compute = compute or Compute.best(mixed=plan.training.precision == "auto")
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(plan.seed)
            self.network = self.compute.adapt(build_network(plan.model))
        self._state = self.network.state_dict()

    def weights(self) -> Tensors:
        return from_torch(self._state, self.compute.device)

    def load(self, weights: Tensors) -> None:
        into_torch(weights, self._state, self.compute.device)

    def predict(self, volumes: Sequence[Path], progress: Progress) -> NDArray[np.float64]:
        """Standardised predictions, one for each cached volume. In float32: bfloat16 shifts ages by half a year."""
        size, outputs = self.plan.training.batch_size, []
        groups = [volumes[first : first + size] for first in range(0, len(volumes), size)]
        self.network.eval()
        with torch.no_grad():
            for scans in batches.load(groups, self.compute.device):
                outputs.append(self.network(scans)[:, 0])
                progress(len(outputs) / len(groups))
        return torch.cat(outputs).double().cpu().numpy()
