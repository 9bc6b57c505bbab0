"""A network's last layers as plain arrays, so that a small study can fine-tune them."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import nn

from neurofed_node.matching.study import Array, Layer
from neurofed_node.models.parts import head_name
from neurofed_node.training import batches
from neurofed_node.training.predictor import Predictor


def _as_layer(module: nn.Module, width: int, device: torch.device) -> Layer:
    """Of anything affine, such as a linear layer with BatchNorm after it."""
    responses = module(torch.cat([torch.zeros(1, width), torch.eye(width)]).to(device)).double().cpu().numpy()
    return responses[1:] - responses[0], responses[0]


@torch.no_grad()
def tail_of(predictor: Predictor) -> tuple[nn.Module, list[Layer]] | None:
    """The module at which it starts, and its layers: the MLP's last two, and any other network's last one."""
    network, device = predictor.network.eval(), predictor.compute.device
    head = network.get_submodule(head_name(network))
    if not isinstance(head, nn.Linear):
        return None
    last = (
        head.weight.T.double().cpu().numpy(),
        head.bias.double().cpu().numpy() if head.bias is not None else np.zeros(head.out_features),
    )
    if predictor.plan.model == "mlp" and isinstance(network, nn.Sequential):
        return network[4], [_as_layer(nn.Sequential(network[4], network[5]), 64, device), last]
    return head, [last]


@torch.no_grad()
def outputs_and_tail_inputs(predictor: Predictor, start: nn.Module, inputs: Sequence[Path]) -> Array:
    """Side by side, from one pass."""
    rows, entering, size = [], list[torch.Tensor](), predictor.plan.training.batch_size
    with start.register_forward_pre_hook(lambda _, given: entering.append(given[0])):
        for batch in batches.load(
            [inputs[first : first + size] for first in range(0, len(inputs), size)], predictor.compute.device
        ):
            rows.append(torch.cat([predictor.network(batch), entering.pop()], 1))
    return torch.cat(rows).double().cpu().numpy()
