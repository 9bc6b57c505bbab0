"""A training step recorded once as a CUDA graph. DenseNet launches thousands of small kernels a step,
and launching them one by one from Python leaves a fast GPU waiting."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

Backward = Callable[[Tensor, Tensor], Tensor]  # (scans, targets) to the loss, leaving fresh gradients

_WARMUP_STEPS = 2


def record(backward: Backward, network: nn.Module, scans: Tensor, targets: Tensor) -> Backward:
    """`backward` for batches of this one shape. Recording leaves the network as it was."""
    inputs = scans.clone(), targets.clone()
    buffers = [buffer.clone() for buffer in network.buffers()]
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(_WARMUP_STEPS):  # cuDNN must choose its kernels before the recording
            backward(*inputs)
    torch.cuda.current_stream().wait_stream(stream)
    for buffer, before in zip(network.buffers(), buffers, strict=True):
        buffer.copy_(before)
    network.zero_grad()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        loss = backward(*inputs)

    def replay(scans: Tensor, targets: Tensor) -> Tensor:
        inputs[0].copy_(scans)
        inputs[1].copy_(targets)
        graph.replay()
        return loss

    return replay
