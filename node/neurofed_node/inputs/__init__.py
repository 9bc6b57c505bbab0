"""From a dataset's files to the tensors that a plan asks for."""

from collections.abc import Sequence

from neurofed_common.plan_parts import Connectomes, Input
from neurofed_node.connectomes.atlas_map import AtlasMap
from neurofed_node.connectomes.files import ConnectomeFiles
from neurofed_node.datasets.dataset import Dataset
from neurofed_node.inputs.anatomy import Anatomy
from neurofed_node.inputs.connectomes import MappedConnectomes

Inputs = Anatomy | MappedConnectomes


def open_inputs(
    dataset: Dataset, wanted: Input | Connectomes, maps: Sequence[AtlasMap], regions: Sequence[int] = ()
) -> Inputs:
    return (
        MappedConnectomes(dataset, wanted, maps, regions)
        if isinstance(wanted, Connectomes)
        else Anatomy(dataset, wanted)
    )


def default_input(dataset: Dataset) -> Input | Connectomes:
    """With no plan to say: the T1w scans, or else the connectomes in the commonest atlas."""
    if not dataset.has_anatomy:
        for kind in ("functional", "structural"):
            files = ConnectomeFiles(dataset, kind == "structural")
            if commonest := max(files.by_atlas, key=lambda name: len(files.by_atlas[name]), default=None):
                return Connectomes(modality="connectome", atlas=files.names[commonest], kind=kind)
    return Input.model_validate({"modality": "T1w", "voxel_mm": 12})  # so coarse that any derivative will do
