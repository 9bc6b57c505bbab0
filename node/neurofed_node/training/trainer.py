"""One site's training in one round."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from neurofed_common.plan import Plan
from neurofed_common.plan_parts import Input
from neurofed_common.tensors import Tensors
from neurofed_node.models.parts import Standardise
from neurofed_node.outputs import Floats, Targets, spans
from neurofed_node.training import batches, graph
from neurofed_node.training.exchange import from_torch, into_torch
from neurofed_node.training.learner import Progress
from neurofed_node.training.precision import Compute
from neurofed_node.training.predictor import Predictor

_SHIFT_MM = 4
_STATISTICS_BATCHES = 4
# A CPU gains no speed from more at once, and DenseNet121 needs about 5 GB for these: four scans of 130³.
_CPU_VOXELS = 9_000_000
_GRAPHED = ("densenet", "sfcn")  # the networks that are known to replay well


class Trainer(Predictor):
    """AdamW. Its moments carry over from round to round, and never leave the site."""

    def __init__(self, plan: Plan, compute: Compute | None = None, edges: int = 0) -> None:
        super().__init__(plan, compute, edges)
        device = self.compute.device
        parameters = {name: weight for name, weight in self.trained.named_parameters() if weight.requires_grad}
        self._optimiser = torch.optim.AdamW(parameters.values(), weight_decay=plan.training.weight_decay, fused=True)
        self._moments: dict[str, Tensor] = {}
        for name, parameter in parameters.items():
            # Made here, not at the first step, so that saved moments have somewhere to go.
            state = self._optimiser.state[parameter] = {
                "step": torch.zeros((), device=device),
                "exp_avg": torch.zeros_like(parameter),
                "exp_avg_sq": torch.zeros_like(parameter),
            }
            self._moments |= {f"{name}.{kind}": moment for kind, moment in state.items()}
        # float16 would lose small gradients unless the loss is scaled.
        self._scaler = torch.amp.GradScaler(device.type, init_scale=2.0**10, enabled=self.compute.half == torch.float16)
        layers = list(self.trained.modules())
        self._batch_norms = [
            layer for layer in layers if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d)
        ]
        self._standardisers = [layer for layer in layers if isinstance(layer, Standardise)]
        self._graphs: dict[torch.Size, graph.Backward] = {}
        self._spans = list(spans(plan.labels))
        self._frozen = False
        self.correct: Callable[[], None] | None = None  # changes the gradients before each step
        self.admit: Callable[[set[Path]], None] = lambda _: None  # may refuse the scans that `steps` reaches
        self._optimiser.register_step_pre_hook(lambda *_: self.correct() if self.correct else None)

    def batch_norm_names(self) -> list[str]:
        """Of those layers' weights and statistics."""
        layers = {name for name, layer in self.network.named_modules() if layer in self._batch_norms}
        return [name for name in self._state if name.rpartition(".")[0] in layers]

    def freeze_statistics(self, frozen: bool) -> None:
        """FixBN (Zhong et al. 2023, arXiv:2303.06530): train with BatchNorm's shared statistics, and leave them be."""
        if frozen != self._frozen:
            self._frozen, self._graphs = frozen, {}

    def moments(self) -> Tensors:
        return from_torch(self._moments, self.compute.device)

    def load_moments(self, moments: Tensors) -> None:
        into_torch(moments, self._moments, self.compute.device)

    def forget_moments(self) -> None:
        for moment in self._moments.values():
            moment.zero_()

    def _loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Summed over scans. `targets` is (N, labels, 2): each value, and its weight."""
        values, weights = targets.unbind(2)
        if not self.plan.classes:
            return ((outputs - values).abs() * weights).mean(1).sum()
        losses = [
            nn.functional.cross_entropy(outputs[:, span], value.long(), reduction="none")
            if span.stop - span.start > 1
            else (outputs[:, span.start] - value).abs()
            for span, value in zip(self._spans, values.unbind(1), strict=True)
        ]
        return (torch.stack(losses, 1) * weights).mean(1).sum()

    def mean_loss(self, inputs: Sequence[Path], targets: Targets) -> float:
        """Of the model as it stands."""
        self._measure_features(inputs, [layer for layer in self._standardisers if not layer.is_measured])
        outputs = torch.from_numpy(self.predict(inputs, lambda _: None))
        return float(self._loss(outputs, torch.from_numpy(np.stack(targets, -1)))) / len(inputs)

    def _pieces(self, scans: Tensor) -> int:
        """BatchNorm needs two scans in each."""
        usual = 1 if self.compute.on_gpu else math.ceil(scans.numel() / _CPU_VOXELS)
        return min(usual << self.halvings, max(1, len(scans) // 2))

    def _backward(self, scans: Tensor, targets: Tensor) -> Tensor:
        self.trained.zero_grad()
        pieces, losses = self._pieces(scans), []
        for piece, wanted in zip(scans.tensor_split(pieces), targets.tensor_split(pieces), strict=True):
            with self.compute.autocast():
                loss = self._loss(self.trained(piece).flatten(1), wanted) / len(scans)
            self._scaler.scale(loss).backward()
            losses.append(loss.detach())
        return torch.stack(losses).sum()

    def gradients(self, scans: Tensor, targets: Tensor) -> Tensor:
        """Set every parameter's gradient for one batch, and return its loss."""
        if not self.compute.on_gpu or self.encode or not self.plan.model.startswith(_GRAPHED):
            return self._backward(scans, targets)
        if scans.shape not in self._graphs:
            # Only the newest graph writes to the gradients that the optimiser reads.
            self._graphs = {scans.shape: graph.record(self._backward, self.trained, scans, targets)}
        return self._graphs[scans.shape](scans, targets)

    def train(self, inputs: Sequence[Path], targets: Targets, number: int, rate: float, progress: Progress) -> Floats:
        recipe, device = self.plan.training, self.compute.device
        rng = np.random.default_rng([self.plan.seed, number])  # by round, so that a restart repeats it
        shuffling = rng if recipe.shuffle else None
        an_epoch = math.ceil(len(inputs) / recipe.batch_size)
        steps = recipe.steps or recipe.epochs * an_epoch
        epochs = [batches.epoch(len(inputs), recipe.batch_size, shuffling) for _ in range(math.ceil(steps / an_epoch))]
        order = np.concatenate(epochs)[:steps]
        groups = [[inputs[index] for index in row] for row in order]
        if recipe.steps:
            self.admit({path for group in groups for path in group})
        wanted = torch.tensor(np.stack(targets, -1)[order], dtype=torch.float32, device=device)
        reach = 0  # in voxels; none means no augmentation
        if recipe.augment and not self.encode and isinstance(self.plan.input, Input):
            reach = max(1, round(_SHIFT_MM / self.plan.input.voxel_mm))
        self._optimiser.param_groups[0]["lr"] = rate
        self._measure_features(inputs, [layer for layer in self._standardisers if not layer.is_measured])
        losses = torch.zeros(len(order), device=device)  # read once, at the end, so that no step waits for the GPU
        torch.manual_seed(int(rng.spawn(1)[0].integers(2**63)))  # for dropout
        self.trained.train()
        for layer in self._batch_norms:
            layer.train(not self._frozen)
        for step, batch in enumerate(self.inputs(groups)):
            losses[step] = self.gradients(batches.augment(batch, reach, rng) if reach else batch, wanted[step])
            if self.correct:
                self._scaler.unscale_(self._optimiser)
            self._scaler.step(self._optimiser)
            self._scaler.update()
            progress((step + 1) / len(order))
        self.trained.eval()
        self._measure_features(inputs, self._standardisers)
        if recipe.batch_statistics == "measured" and self._batch_norms and not self._frozen:
            self._measure_batch_statistics(groups[: min(_STATISTICS_BATCHES, an_epoch)])
        return losses.double().cpu().numpy()

    def _measure_features(self, inputs: Sequence[Path], layers: Sequence[Standardise]) -> None:
        """Each site sends its own statistics, so the average that comes back is the federation's."""
        for layer in layers:
            layer.measure(next(self.inputs([inputs])))

    def _measure_batch_statistics(self, groups: Sequence[Sequence[Path]]) -> None:
        """BatchNorm's running averages describe earlier weights, which can shift every predicted age by decades.

        So they are measured afresh with the weights that are sent, in float32 and without dropout, as predictions are.
        """
        with torch.no_grad():
            seen = 0
            for piece in (piece for batch in self.inputs(groups) for piece in batch.tensor_split(self._pieces(batch))):
                seen += len(piece)
                for layer in self._batch_norms:
                    layer.train().momentum = len(piece) / seen
                self.trained(piece)
