"""Where a network runs, and in which precision and memory layout."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Self

import torch
from torch import Tensor, nn

from neurofed_node.models.parts import head_name

_THIN = 2  # voxels


@dataclass(frozen=True)
class Compute:
    device: torch.device
    half: torch.dtype | None  # None for plain float32

    @classmethod
    def best(cls, mixed: bool = True) -> Self:
        """CUDA when present, and half precision only where the hardware has it: emulated, it is slower."""
        if torch.cuda.is_available():
            # Not bfloat16: cuDNN's BatchNorm does not take it, which makes a step half as long again.
            return cls(torch.device("cuda"), torch.float16 if mixed else None)
        native = torch.cpu._is_avx512_bf16_supported()
        return cls(torch.device("cpu"), torch.bfloat16 if mixed and native else None)

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    def __str__(self) -> str:
        where = torch.cuda.get_device_name(self.device) if self.on_gpu else "the CPU"
        return f"{where} in {str(self.half or torch.float32).removeprefix('torch.')}"

    def autocast(self) -> torch.autocast:
        # Its cache of cast weights would go stale inside a CUDA graph.
        return torch.autocast(self.device.type, self.half, enabled=self.half is not None, cache_enabled=False)

    def adapt(self, network: nn.Module, relayout: bool = True) -> nn.Module:
        """Move a network here and make it fast. Its weights keep their names, shapes and dtype."""
        network.to(self.device)
        convolutions = [layer for layer in network.modules() if isinstance(layer, nn.Conv3d)]
        if relayout and convolutions:
            self._go_channels_last(network, convolutions)
        if self.half:
            # Half precision would round a predicted age to a third of a year.
            _in_float32(network.get_submodule(head_name(network)), lambda _: True)
        if self.half and not self.on_gpu:
            # On thin feature maps, the CPU's bfloat16 convolution returns garbage weight gradients.
            for layer in convolutions:
                _in_float32(layer, lambda features: min(features.shape[2:]) <= _THIN)
        return network

    def _go_channels_last(self, network: nn.Module, convolutions: list[nn.Conv3d]) -> None:
        network.to(memory_format=torch.channels_last_3d)  # type: ignore[call-overload]
        # Two kinds of layer fall back to channels-first, and would take all that follow with them: the
        # stem, since with one channel both layouts look alike, and 3D average pooling.
        pools = [layer for layer in network.modules() if isinstance(layer, nn.AvgPool3d | nn.AdaptiveAvgPool3d)]
        for layer in (convolutions[0], *pools):
            layer.register_forward_hook(_stay_channels_last)
        if self.on_gpu and _geometry(stem := convolutions[0]) == (7, 2, 3):
            stem.forward = partial(folded_stem, stem)  # type: ignore[method-assign]
        for layer in convolutions:
            if not self.on_gpu and _geometry(layer) == (1, 1, 0):
                layer.forward = partial(_pointwise, layer)  # type: ignore[method-assign]


def _geometry(layer: nn.Conv3d) -> tuple[object, ...] | None:
    """The kernel, stride and padding, if each is the same along every axis and the layer has no groups."""
    along_axes = set(zip(layer.kernel_size, layer.stride, layer.padding, strict=False))
    return along_axes.pop() if len(along_axes) == 1 and layer.groups == 1 else None


def _channels_last(features: Tensor) -> Tensor:
    return features.contiguous(memory_format=torch.channels_last_3d)


def _stay_channels_last(_: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    if inputs[0].requires_grad:
        inputs[0].register_hook(_channels_last)
    return _channels_last(output)


def _pointwise(layer: nn.Conv3d, features: Tensor) -> Tensor:
    """A 1×1×1 convolution as a matrix product. The CPU's own takes a slow, channels-first path."""
    return nn.functional.linear(features.movedim(1, -1), layer.weight.flatten(1), layer.bias).movedim(-1, 1)


def _fold(volumes: Tensor) -> Tensor:
    """Each 2×2×2 block of voxels becomes eight channels of one voxel."""
    n, channels, x, y, z = volumes.shape
    blocks = volumes.reshape(n, channels, x // 2, 2, y // 2, 2, z // 2, 2).permute(0, 2, 4, 6, 1, 3, 5, 7)
    return blocks.reshape(n, x // 2, y // 2, z // 2, 8 * channels).movedim(-1, 1)


def folded_stem(layer: nn.Conv3d, scans: Tensor) -> Tensor:
    """A 7³ convolution of stride 2 as the equal 4³ one on folded scans. Tensor cores need eight channels."""
    padding = [width for side in reversed(scans.shape[2:]) for width in (3, 3 + side % 2)]
    weight = nn.functional.pad(layer.weight, (0, 1) * 3)
    return nn.functional.conv3d(_fold(nn.functional.pad(scans, padding)), _fold(weight), layer.bias)


def _in_float32(layer: nn.Module, when: Callable[[Tensor], bool]) -> None:
    mixed = layer.forward

    def forward(features: Tensor) -> object:
        if not when(features):
            return mixed(features)
        with torch.autocast(features.device.type, enabled=False):
            return mixed(features.float())

    layer.forward = forward
