"""Corrections to each step's gradients, which keep a site from drifting towards a model of its own people."""

from collections.abc import Mapping

import torch
from torch import Tensor

from neurofed_common.tensors import Tensors
from neurofed_node.training.exchange import from_torch, into_torch


class Pull:
    """FedProx (Li et al. 2020, arXiv:1812.06127): the loss gains μ/2 ‖w − w₀‖², where w₀ is the shared model."""

    def __init__(self, parameters: Mapping[str, Tensor], mu: float) -> None:
        self._mu, self._pairs = mu, [(weight, weight.detach().clone()) for weight in parameters.values()]

    @torch.no_grad()
    def __call__(self) -> None:
        for weight, shared in self._pairs:
            if weight.grad is not None:
                weight.grad.add_(weight - shared, alpha=self._mu)


class Controls:
    """SCAFFOLD (Karimireddy et al. 2020, arXiv:1910.06378): each gradient g becomes g − cᵢ + c.

    The site's next cᵢ is its mean g. Under plain SGD that is the paper's option II, cᵢ − c + (x − y) / Kη,
    which would not hold for AdamW's rescaled steps. c is the mean of the sites' cᵢ.
    """

    def __init__(self, parameters: Mapping[str, Tensor], shared: Tensors, own: Tensors | None) -> None:
        """A site with no `own` yet takes the shared ones, and so corrects nothing."""
        self._parameters, self._device, self._steps = parameters, next(iter(parameters.values())).device, 0
        self._shifts, self._totals = ({name: torch.zeros_like(w) for name, w in parameters.items()} for _ in range(2))
        into_torch(shared, self._shifts, self._device)
        into_torch(own or shared, self._totals, self._device)
        for name, total in self._totals.items():
            self._shifts[name] -= total
            total.zero_()

    @torch.no_grad()
    def __call__(self) -> None:
        self._steps += 1
        for name, weight in self._parameters.items():
            if weight.grad is not None:
                self._totals[name] += weight.grad.nan_to_num(0, 0, 0)  # float16 overflows now and then
                weight.grad += self._shifts[name]

    def own(self) -> Tensors:
        return from_torch({name: total / self._steps for name, total in self._totals.items()}, self._device)
