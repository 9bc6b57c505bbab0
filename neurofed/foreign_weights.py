"""Weights that NeuroFed did not write, such as FLightcase's."""

import pickle
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from neurofed_common.errors import NeuroFedError
from neurofed_common.tensors import Tensors

_WRAPPERS = ("state_dict", "model_state_dict", "model")  # under which checkpoints keep their weights


def read_foreign_weights(path: Path) -> Tensors:
    """A state dict. No code in the file is ever run."""
    try:
        state = load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, IndexError, KeyError, ValueError, SafetensorError):
        state = None
    if isinstance(state, Mapping):
        state = next((state[key] for key in _WRAPPERS if isinstance(state.get(key), Mapping)), state)
    if not (isinstance(state, Mapping) and state and all(isinstance(value, torch.Tensor) for value in state.values())):
        raise NeuroFedError(
            f"{path} is not a plain state dict, and anything more could run code when it is opened. "
            "Save it with torch.save(network.state_dict(), FILE)."
        )
    return Tensors.pack(
        {
            str(name).removeprefix("module."): (value.float() if value.is_floating_point() else value.long())
            .detach()
            .numpy()
            for name, value in state.items()
        }
    )
