"""DP-SGD (Abadi et al. 2016, arXiv:1607.00133) by person, with Opacus's clipping."""

import math
import os
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from opacus.grad_sample import GradSampleModuleFastGradientClipping
from torch import Tensor, nn

from neurofed_common.errors import SiteError
from neurofed_common.plan import Plan
from neurofed_common.v1.task_pb2 import FAILURE_CANNOT_PROTECT
from neurofed_node.outputs import Floats, Targets
from neurofed_node.stewardship.budget import Spending, epsilon_of, least_noise
from neurofed_node.training.learner import Progress
from neurofed_node.training.trainer import Trainer

Charge = Callable[[Spending, int], Spending]  # as Budget.charge, for one run

warnings.filterwarnings("ignore", "Full backward hook is firing")  # since the first layer's input needs no gradient


def _uniform(count: int) -> Tensor:
    """From the operating system. Whoever could guess a generator's seed could take the noise out again."""
    return torch.from_numpy(((np.frombuffer(os.urandom(8 * count), np.uint64) >> 12) + 0.5) / 2**52)


def secret_noise(like: Tensor) -> Tensor:
    """Standard normal, in float64. The noisy sum is then rounded to float32, which hides the gaps in its values."""
    return torch.special.ndtri(_uniform(like.numel())).view(like.shape).to(like.device)  # type: ignore[no-any-return]


class PrivateTrainer(Trainer):
    """A step takes each person with the same chance, and one of their scans, so that a person counts once."""

    def __init__(self, plan: Plan, edges: int, people: Mapping[Path, str], charge: Charge) -> None:
        super().__init__(plan, edges=edges)
        self._people, self._charge, self.epsilon = people, charge, 0.0
        self._planned: Spending | None = None
        for layer in self._batch_norms:  # it would mix people, so it keeps the values that it came with
            layer.requires_grad_(False)
        self._weights = [weight for weight in self.trained.parameters() if weight.requires_grad]
        owners = [layer for layer in self.trained.modules() if any(w.requires_grad for w in layer.parameters(False))]
        if not all(type(layer) in (nn.Linear, nn.Conv3d) for layer in owners):
            raise SiteError(FAILURE_CANNOT_PROTECT, "Refused a plan whose trained layers cannot be clipped by person.")
        self._clipper = GradSampleModuleFastGradientClipping(
            self.trained, loss_reduction="sum", max_grad_norm=plan.privacy.clip
        )

    def clipped_sum(self, scans: Tensor, targets: Tensor) -> list[Tensor]:
        """Of the scans' gradients, each shortened to the plan's `clip`."""
        outputs = self.trained(scans).flatten(1)
        losses = torch.stack([self._loss(outputs[row, None], targets[row, None]) for row in range(len(scans))])
        losses.sum().backward(retain_graph=True)
        shares = self._clipper.get_clipping_coef()
        self._clipper.zero_grad(set_to_none=True)
        self._clipper.disable_hooks()
        gradients = torch.autograd.grad((shares * losses).sum(), self._weights)
        self._clipper.enable_hooks()
        return list(gradients)

    def train(self, inputs: Sequence[Path], targets: Targets, number: int, rate: float, progress: Progress) -> Floats:
        """Returns no loss, since that would not be private."""
        recipe, privacy, rows_of = self.plan.training, self.plan.privacy, defaultdict(list)
        for row, path in enumerate(inputs):
            rows_of[self._people[path]].append(row)
        people = list(rows_of.values())
        chance = min(1, recipe.batch_size / len(people))
        steps = recipe.steps or recipe.epochs * math.ceil(1 / chance)
        if not self._planned:
            assert privacy.epsilon
            noise = least_noise(privacy.epsilon, privacy.delta, chance, steps * self.plan.rounds)
            self._planned = Spending(noise=noise, rate=chance, steps=steps * self.plan.rounds)
        self.epsilon = epsilon_of([self._charge(self._planned, steps)], privacy.delta)

        wanted = torch.tensor(np.stack(targets, -1), dtype=torch.float32, device=self.compute.device)
        self._optimiser.param_groups[0]["lr"] = rate
        self.trained.train()
        for layer in self._batch_norms:
            layer.eval()
        for step in range(steps):
            lots = zip(people, _uniform(len(people)).tolist(), _uniform(len(people)).tolist(), strict=True)
            drawn = [rows[int(which * len(rows))] for rows, lot, which in lots if lot < chance]
            total = [secret_noise(weight).mul_(self._planned.noise * privacy.clip) for weight in self._weights]
            size = max(1, recipe.batch_size >> self.halvings)
            for piece in (drawn[first : first + size] for first in range(0, len(drawn), size)):
                scans = next(self.inputs([[inputs[row] for row in piece]]))
                for part, gradient in zip(total, self.clipped_sum(scans, wanted[piece]), strict=True):
                    part += gradient
            for weight, part in zip(self._weights, total, strict=True):
                weight.grad = torch.empty_like(weight).copy_(part / (chance * len(people)))
            self._optimiser.step()
            progress((step + 1) / steps)
        self.trained.eval()
        return np.empty(0)
