"""A light network in the style of SFCN (Peng et al. 2021), with a linear head."""

from itertools import pairwise

from torch import nn

_WIDTHS = (16, 32, 64, 128)
_FEATURES = 64


def sfcn(channels: int, outputs: int) -> nn.Sequential:
    """Four blocks of convolution, BatchNorm, pooling and ReLU; then a 1×1×1 block, the average, and a linear layer."""
    layers: list[nn.Module] = []
    for narrow, wide in pairwise((channels, *_WIDTHS)):
        layers += [nn.Conv3d(narrow, wide, 3, padding=1, bias=False), nn.BatchNorm3d(wide), nn.MaxPool3d(2), nn.ReLU()]
    layers += [nn.Conv3d(_WIDTHS[-1], _FEATURES, 1, bias=False), nn.BatchNorm3d(_FEATURES), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool3d(1), nn.Flatten(), nn.Linear(_FEATURES, outputs))
