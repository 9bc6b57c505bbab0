"""Named tensors as they travel and are spooled: a typed manifest beside one flat payload."""

import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import accumulate, groupby
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from blake3 import blake3
from numpy.typing import NDArray

from neurofed_common.errors import NeuroFedError
from neurofed_common.v1 import tensors_pb2

MAX_TENSORS = 10_000  # DenseNet121 has 727
MAX_PAYLOAD_BYTES = 4 * 2**30
MAX_NAME_LENGTH = 200
MAX_DIMENSIONS = 8
VARIANCES = ("running_var", "variance")  # how the names of tensors end that are never negative

Array = NDArray[Any]
Payload = NDArray[np.uint8]

_FROM_WIRE = {
    tensors_pb2.DTYPE_FLOAT16: "float16",
    tensors_pb2.DTYPE_FLOAT32: "float32",
    tensors_pb2.DTYPE_FLOAT64: "float64",
    tensors_pb2.DTYPE_INT32: "int32",
    tensors_pb2.DTYPE_INT64: "int64",
}
_TO_WIRE = {name: code for code, name in _FROM_WIRE.items()}
_ITEM_BYTES = {name: np.dtype(name).itemsize for name in _TO_WIRE}


class TensorError(NeuroFedError):
    """Tensors that are malformed, or not the ones expected."""


class Spec(NamedTuple):
    """One tensor's entry in a manifest."""

    name: str
    dtype: str
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * _ITEM_BYTES[self.dtype]


@dataclass(frozen=True)
class Layout:
    """Where each tensor lies in a payload."""

    specs: tuple[Spec, ...]

    @cached_property
    def offsets(self) -> list[int]:
        return list(accumulate((spec.nbytes for spec in self.specs), initial=0))

    @property
    def nbytes(self) -> int:
        return self.offsets[-1]

    def stretches(self) -> Iterator[tuple[np.dtype[Any], int, int]]:
        """Each dtype with the byte offsets at which its tensors start and stop."""
        first = 0
        for dtype, specs in groupby(self.specs, key=lambda spec: spec.dtype):
            last = first + len(list(specs))
            yield np.dtype(dtype), self.offsets[first], self.offsets[last]
            first = last

    @cached_property
    def _preamble(self) -> bytes:
        return json.dumps(self.specs, separators=(",", ":")).encode()

    def hasher(self) -> blake3:
        """A hash that gives the digest once it has been fed the payload."""
        return blake3(self._preamble)

    def require_same(self, other: "Layout") -> None:
        """Name the first tensor in which `other` differs from this layout."""
        if other == self:
            return
        expected, given = ({spec.name: spec for spec in layout.specs} for layout in (self, other))
        for name, spec in given.items():
            if name not in expected:
                raise TensorError(f'tensor "{name}" is not in the model')
            if spec.shape != expected[name].shape:
                raise TensorError(f'tensor "{name}" has shape {spec.shape}, not {expected[name].shape}')
            if spec.dtype != expected[name].dtype:
                raise TensorError(f'tensor "{name}" has dtype {spec.dtype}, not {expected[name].dtype}')
        raise TensorError(f'tensor "{min(expected.keys() - given.keys())}" is missing')

    @classmethod
    def sorted(cls, specs: Iterable[Spec]) -> Self:
        # Widest first keeps every tensor aligned, and makes each dtype one stretch that numpy handles in one call.
        return cls(tuple(sorted(specs, key=lambda spec: (-_ITEM_BYTES[spec.dtype], spec.dtype, spec.name))))

    @classmethod
    def from_manifest(cls, manifest: tensors_pb2.Manifest) -> "Layout":
        """Check a manifest from the wire, before any of its payload is accepted."""
        if not re.fullmatch("[0-9a-f]{64}", manifest.digest):
            raise TensorError("the digest is malformed")
        if not 0 < len(manifest.tensors) <= MAX_TENSORS:
            raise TensorError(f"there are {len(manifest.tensors):,} tensors, and the limit is 1 to {MAX_TENSORS:,}")
        listing = tensors_pb2.Manifest()
        listing.CopyFrom(manifest)
        listing.ClearField("digest")
        return cls._listed_in(listing.SerializeToString())

    @staticmethod
    @lru_cache(maxsize=4)  # every message of a run lists the same tensors
    def _listed_in(listing: bytes) -> "Layout":
        specs = []
        for tensor in tensors_pb2.Manifest.FromString(listing).tensors:
            name, shape = tensor.name, tuple(tensor.shape)
            if not 0 < len(name) <= MAX_NAME_LENGTH or not name.isprintable():
                raise TensorError(f"a tensor's name is not 1 to {MAX_NAME_LENGTH} printable characters")
            if name == "__metadata__":
                raise TensorError(f'the name "{name}" is reserved by safetensors')
            if tensor.dtype not in _FROM_WIRE:
                raise TensorError(f'tensor "{name}" has an unknown dtype')
            if len(shape) > MAX_DIMENSIONS or 0 in shape:
                raise TensorError(f'tensor "{name}" is empty, or has more than {MAX_DIMENSIONS} dimensions')
            specs.append(Spec(name, _FROM_WIRE[tensor.dtype], shape))
        layout = Layout.sorted(specs)
        if list(layout.specs) != specs or len({spec.name for spec in specs}) < len(specs):
            raise TensorError("the tensors are out of order, or one is listed twice")
        if layout.nbytes > MAX_PAYLOAD_BYTES:
            raise TensorError(f"the tensors take more than the limit of {MAX_PAYLOAD_BYTES:,} bytes")
        return layout

    @cached_property
    def _listing(self) -> bytes:
        listing = tensors_pb2.Manifest()
        for name, dtype, shape in self.specs:
            listing.tensors.add(name=name, dtype=_TO_WIRE[dtype], shape=shape)
        return listing.SerializeToString()

    def manifest(self, digest: str) -> tensors_pb2.Manifest:
        manifest = tensors_pb2.Manifest.FromString(self._listing)
        manifest.digest = digest
        return manifest


@dataclass(frozen=True, eq=False)
class Tensors:
    """A model's weights, or any other named arrays, in one buffer."""

    layout: Layout
    payload: Payload

    @classmethod
    def pack(cls, arrays: Mapping[str, Array]) -> Self:
        layout = Layout.sorted(Spec(name, array.dtype.name, array.shape) for name, array in arrays.items())
        packed = cls(layout, np.empty(layout.nbytes, np.uint8))
        for name, view in packed.arrays().items():
            view[...] = arrays[name]
        return packed

    @classmethod
    def of(cls, name: str, array: Array) -> Self:
        """One flat array, without a copy."""
        return cls(Layout((Spec(name, array.dtype.name, array.shape),)), array.view(np.uint8))

    @classmethod
    def from_file(cls, layout: Layout, path: Path) -> Self:
        """Map a payload into memory. Writes to it stay private."""
        return cls(layout, np.asarray(np.memmap(path, np.uint8, "c", shape=layout.nbytes)))

    def overlaid(self, other: "Tensors") -> Self:
        """With `other`'s tensors added, or in place of those of the same name."""
        return self.pack(self.arrays() | other.arrays())

    def arrays(self) -> dict[str, Array]:
        """Views into the payload, by name."""
        return {
            spec.name: np.ndarray(spec.shape, spec.dtype, self.payload, offset)
            for spec, offset in zip(self.layout.specs, self.layout.offsets, strict=False)
        }

    @cached_property
    def digest(self) -> str:
        return self.layout.hasher().update(self.payload.data).hexdigest()

    @cached_property
    def manifest(self) -> tensors_pb2.Manifest:
        return self.layout.manifest(self.digest)

    def require_finite(self) -> None:
        for dtype, start, stop in self.layout.stretches():
            if dtype.kind == "f" and not np.isfinite(self.payload[start:stop].view(dtype)).all():
                name = next(name for name, array in self.arrays().items() if not np.isfinite(array).all())
                raise TensorError(f'tensor "{name}" has a non-finite value')
