"""Tensors that travel or rest beside a model's weights. Each group's names begin alike."""

from collections.abc import Mapping

from neurofed_common.tensors import Array, Tensors

# No name in a torch network begins with a dot.
CONTROLS = ".scaffold/"  # SCAFFOLD's, which go to the sites and back
STATE = ".state/"  # a strategy's, in a checkpoint
COMBAT = ".combat/"  # in a finished model


def group(tensors: Tensors, prefix: str) -> dict[str, Array]:
    """Without the prefix."""
    return {name.removeprefix(prefix): array for name, array in tensors.arrays().items() if name.startswith(prefix)}


def joined(tensors: Tensors, prefix: str, arrays: Mapping[str, Array]) -> Tensors:
    added = {prefix + name: array for name, array in arrays.items()}
    return Tensors.pack(tensors.arrays() | added) if added else tensors


def without(tensors: Tensors, *prefixes: str) -> Tensors:
    """By default, the weights alone."""
    prefixes = prefixes or (CONTROLS, STATE, COMBAT)
    if not any(spec.name.startswith(prefixes) for spec in tensors.layout.specs):
        return tensors
    return Tensors.pack({name: array for name, array in tensors.arrays().items() if not name.startswith(prefixes)})
