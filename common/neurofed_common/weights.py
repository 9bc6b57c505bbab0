"""Tensors at rest: safetensors files that carry their format version and their digest."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from neurofed_common.errors import NeuroFedError, require_format
from neurofed_common.files import replacing
from neurofed_common.tensors import TensorError, Tensors

FORMAT = 2
# One key, because safetensors writes several in an order that varies from save to save.
_METADATA_KEY = "neurofed"


class ForeignFileError(NeuroFedError):
    pass


class Noted(NamedTuple):
    """Tensors with the notes that say what they are, as in a model's file or an atlas map's."""

    tensors: Tensors
    notes: dict[str, Any]


def save_weights(path: Path, tensors: Tensors, notes: dict[str, Any] | None = None, *, sync: bool = True) -> None:
    """Write `tensors`, with `notes` as JSON in the file's metadata."""
    metadata = json.dumps({**(notes or {}), "format": FORMAT, "digest": tensors.digest})
    with replacing(path, sync=sync) as draft:
        try:
            # The views are contiguous, as they must be: safetensors corrupts other arrays in silence.
            save_file(tensors.arrays(), draft, {_METADATA_KEY: metadata})
        except SafetensorError as error:
            raise OSError(f"Cannot write {path}: {error}") from None


def load_weights(path: Path) -> Noted:
    """Read what `save_weights` wrote, and check it against its digest."""
    try:
        with safe_open(path, "numpy") as file:
            metadata = (file.metadata() or {}).get(_METADATA_KEY)
            if metadata is None:
                raise ForeignFileError(f"{path} was not written by NeuroFed. Use the file from a run's folder.")
            notes = json.loads(metadata)
            require_format(path, notes["format"], FORMAT)
            names = file.keys()
            tensors = Tensors.pack({name: file.get_tensor(name) for name in names})
        intact = tensors.digest == notes["digest"]
    except (SafetensorError, ValueError, KeyError):
        intact = False
    if not intact:
        raise TensorError(f"{path} is not a model, or is damaged. Check the path, or get the file again.")
    return Noted(tensors, notes)
