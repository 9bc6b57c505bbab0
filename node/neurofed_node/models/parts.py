"""Which part of a network is trained. What lies before that part is computed once for each scan."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from neurofed_common.errors import SiteError
from neurofed_common.v1.task_pb2 import FAILURE_INIT_MISMATCH


class Measured(nn.Module):
    """Fixed measurements of a scan, under a body that learns."""

    def __init__(self, front: nn.Module, body: nn.Module) -> None:
        super().__init__()
        self.front, self.body = front, body

    def forward(self, scans: Tensor) -> Tensor:
        outputs: Tensor = self.body(self.front(scans))
        return outputs


class Standardise(nn.Module):
    """Centres and scales each feature by stored statistics, in training too.

    BatchNorm takes each batch's own mean out, which for ten scans is a random error of five years in every age.
    """

    mean: Tensor
    variance: Tensor
    _FLOOR = 0.1  # of the usual spread, so that a feature that barely varies is not blown up

    def __init__(self, features: int, length: float) -> None:
        """`length` is about that of each row that comes out."""
        super().__init__()
        self._gain: float = length / features**0.5
        self.register_buffer("mean", torch.zeros(features))
        self.register_buffer("variance", torch.zeros(features))

    @property
    def is_measured(self) -> bool:
        return bool(self.variance.any())

    def measure(self, features: Tensor) -> None:
        self.mean.copy_(features.mean(0))
        self.variance.copy_(features.var(0))

    def forward(self, features: Tensor) -> Tensor:
        spread = self.variance.sqrt()
        return (features - self.mean) / (spread + self._FLOOR * spread.mean()).clamp_min(1e-12) * self._gain


class TrainedPart(NamedTuple):
    name: str  # within the network; empty for the whole
    encode: Callable[[Tensor], Tensor] | None  # from scans to the part's input


def head_name(network: nn.Module) -> str:
    """The last layer that has weights."""
    return str([name for name, layer in network.named_modules() if list(layer.parameters(recurse=False))][-1])


def _up_to(network: nn.Module, head: nn.Module) -> Callable[[Tensor], Tensor]:
    def encode(scans: Tensor) -> Tensor:
        seen: list[Tensor] = []
        with head.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
            outputs = network(scans)
        if len(seen) != 1 or not torch.equal(head(seen[0]).flatten(1), outputs):
            raise SiteError(FAILURE_INIT_MISMATCH, "This network does not end in its last layer. Use `transfer: deep`.")
        return seen[0]

    return encode


def trained_part(network: nn.Module, shallow: bool) -> TrainedPart:
    if shallow:
        return TrainedPart(name := head_name(network), _up_to(network, network.get_submodule(name)))
    return TrainedPart("body", network.front) if isinstance(network, Measured) else TrainedPart("", None)
