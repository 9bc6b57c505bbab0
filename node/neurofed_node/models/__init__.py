"""The networks. Each maps scans (N, channels, X, Y, Z), or edges (N, E), to outputs (N, outputs)."""

from importlib.metadata import entry_points
from itertools import pairwise

from torch import nn

from neurofed_common.errors import SiteError
from neurofed_common.networks import PLUGIN, PLUGIN_GROUP
from neurofed_common.plan import Plan
from neurofed_common.plan_parts import Connectomes
from neurofed_common.v1.task_pb2 import FAILURE_MODEL_NOT_INSTALLED
from neurofed_node.models.morphometry import morphometry
from neurofed_node.models.sfcn import sfcn


def _monai(name: str, channels: int, outputs: int) -> nn.Module:
    from monai.networks import nets  # importing MONAI takes seconds

    by_name = {known.casefold(): getattr(nets, known) for known in dir(nets) if not known.islower()}
    network: nn.Module
    if name.startswith("densenet"):
        network = by_name[name](spatial_dims=3, in_channels=channels, out_channels=outputs)
    elif name.startswith("resnet"):  # the stride is torchvision's: MONAI's own default keeps the full size
        network = getattr(nets, name)(spatial_dims=3, n_input_channels=channels, num_classes=outputs, conv1_t_stride=2)
    elif name.startswith("efficientnet"):
        network = nets.EfficientNetBN(name, pretrained=False, spatial_dims=3, in_channels=channels, num_classes=outputs)  # type: ignore[attr-defined]
    else:
        network = by_name[name](spatial_dims=3, in_channels=channels, num_classes=outputs)
    return network


def _plugin(name: str, channels: int, outputs: int, shape: tuple[int, ...]) -> nn.Module:
    installed = entry_points(group=PLUGIN_GROUP)
    if name not in installed.names:
        raise SiteError(
            FAILURE_MODEL_NOT_INSTALLED,
            f'No installed package offers the model "{name}" (there are: {", ".join(installed.names) or "none"}). '
            "Install the lab's package here.",
        )
    network: nn.Module = installed[name].load()(channels=channels, outputs=outputs, shape=shape)
    return network


def _mlp(edges: int, outputs: int) -> nn.Module:
    """FLECHA's."""
    layers: list[nn.Module] = []
    for wide, narrow in pairwise((edges, 64, 8)):
        layers += [nn.Linear(wide, narrow), nn.BatchNorm1d(narrow), nn.ReLU(), nn.Dropout(0.25)]
    return nn.Sequential(*layers, nn.Linear(8, outputs))


def build_network(plan: Plan, edges: int = 0) -> nn.Module:
    outputs = sum(label.outputs for label in plan.labels)
    if isinstance(plan.input, Connectomes):
        return (
            _mlp(edges, outputs)
            if plan.model == "mlp"
            else _plugin(plan.model.removeprefix(PLUGIN), 1, outputs, (edges,))
        )
    channels = len(plan.input.modality)
    if plan.model == "sfcn":
        return sfcn(channels, outputs)
    if plan.model == "morphometry":
        return morphometry(channels, outputs, plan.input.grid)
    if plan.model.startswith(PLUGIN):
        return _plugin(plan.model.removeprefix(PLUGIN), channels, outputs, plan.input.shape)
    return _monai(plan.model, channels, outputs)
