"""The networks that a plan can name. Each maps scans (N, 1, X, Y, Z) to standardised labels (N, 1)."""

from torch import nn

from neurofed_node.models.sfcn import sfcn


def build_network(name: str) -> nn.Module:
    if name == "sfcn":
        return sfcn()
    from monai.networks.nets.densenet import DenseNet121  # importing MONAI takes seconds

    return DenseNet121(spatial_dims=3, in_channels=1, out_channels=1)
