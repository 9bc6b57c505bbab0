"""One site's training in one round."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from neurofed_common.plan import Plan
from neurofed_common.tensors import Tensors
from neurofed_node.training import batches, graph
from neurofed_node.training.exchange import from_torch, into_torch
from neurofed_node.training.precision import Compute
from neurofed_node.training.predictor import Predictor, Progress

_SHIFT_MM = 4
_STATISTICS_BATCHES = 4
# A CPU gains no speed from more at once, and DenseNet121 needs about 5 GB for these: four scans of 130³.
_CPU_VOXELS = 9_000_000


class Trainer(Predictor):
    """AdamW on the absolute error. Its moments carry over from round to round, and never leave the site."""

    def __init__(self, plan: Plan, compute: Compute | None = None) -> None:
        super().__init__(plan, compute)
        device = self.compute.device
        self._optimiser = torch.optim.AdamW(
            self.network.parameters(), weight_decay=plan.training.weight_decay, fused=True
        )
        self._moments: dict[str, Tensor] = {}
        for name, parameter in self.network.named_parameters():
            # Made here, not at the first step, so that saved moments have somewhere to go.
            state = self._optimiser.state[parameter] = {
                "step": torch.zeros((), device=device),
                "exp_avg": torch.zeros_like(parameter),
                "exp_avg_sq": torch.zeros_like(parameter),
            }
            self._moments |= {f"{name}.{kind}": moment for kind, moment in state.items()}
        # float16 would lose small gradients unless the loss is scaled.
        self._scaler = torch.amp.GradScaler(device.type, init_scale=2.0**10, enabled=self.compute.half == torch.float16)
        self._batch_norms = [layer for layer in self.network.modules() if isinstance(layer, torch.nn.BatchNorm3d)]
        self._graphs: dict[torch.Size, graph.Backward] = {}

    def moments(self) -> Tensors:
        return from_torch(self._moments, self.compute.device)

    def load_moments(self, moments: Tensors) -> None:
        into_torch(moments, self._moments, self.compute.device)

    def _backward(self, scans: Tensor, targets: Tensor) -> Tensor:
        self.network.zero_grad()
        pieces = 1 if self.compute.on_gpu else min(math.ceil(scans.numel() / _CPU_VOXELS), max(1, len(scans) // 2))
        losses = []
        for piece, wanted in zip(scans.tensor_split(pieces), targets.tensor_split(pieces), strict=True):
            with self.compute.autocast():
                loss = (self.network(piece)[:, 0] - wanted).abs().sum() / len(scans)
            self._scaler.scale(loss).backward()
            losses.append(loss.detach())
        return torch.stack(losses).sum()

    def gradients(self, scans: Tensor, targets: Tensor) -> Tensor:
        """Set every parameter's gradient for one batch, and return its loss."""
        if not self.compute.on_gpu:
            return self._backward(scans, targets)
        if scans.shape not in self._graphs:
            # Only the newest graph writes to the gradients that the optimiser reads.
            self._graphs = {scans.shape: graph.record(self._backward, self.network, scans, targets)}
        return self._graphs[scans.shape](scans, targets)

    def train(
        self, volumes: Sequence[Path], targets: Sequence[float], number: int, learning_rate: float, progress: Progress
    ) -> float:
        """Train round `number` on standardised targets, and return the mean loss."""
        recipe, device = self.plan.training, self.compute.device
        rng = np.random.default_rng([self.plan.seed, number])  # by round, so that a restart repeats it
        order = np.concatenate([batches.shuffled(len(volumes), recipe.batch_size, rng) for _ in range(recipe.epochs)])
        groups = [[volumes[index] for index in row] for row in order]
        wanted = torch.tensor(np.asarray(targets)[order], dtype=torch.float32, device=device)
        reach = max(1, round(_SHIFT_MM / self.plan.input.voxel_mm))
        self._optimiser.param_groups[0]["lr"] = learning_rate
        self.network.train()
        total = torch.zeros((), device=device)  # read once, at the end, so that no step waits for the GPU
        for step, scans in enumerate(batches.load(groups, device)):
            total += self.gradients(batches.augment(scans, reach, rng) if recipe.augment else scans, wanted[step])
            self._scaler.step(self._optimiser)
            self._scaler.update()
            progress((step + 1) / len(order))
        self._measure_batch_statistics(groups[: min(_STATISTICS_BATCHES, len(order) // recipe.epochs)])
        return total.item() / len(order)

    def _measure_batch_statistics(self, groups: Sequence[Sequence[Path]]) -> None:
        """BatchNorm's running averages describe earlier weights, which can shift every predicted age by decades.

        So they are measured afresh with the weights that are sent, in float32 as predictions are.
        """
        with torch.no_grad():
            for done, scans in enumerate(batches.load(groups, self.compute.device)):
                for layer in self._batch_norms:
                    layer.momentum = 1 / (done + 1)
                self.network(scans)
