"""A model as its changes from one that the other end holds, in 8 or 16 bits with a scale for each block.

What rounding loses is returned as a residual, which the sender adds to its next changes (error feedback).
"""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from neurofed_common.tensors import VARIANCES, Array, Layout, Spec, Tensors

Width = Literal["16bit", "8bit"]

_LEVELS: dict[Width, np.dtype[np.signedinteger]] = {"16bit": np.dtype(np.int16), "8bit": np.dtype(np.int8)}
_BLOCK = 1024  # elements that share a scale
_PIECE = 64 * _BLOCK  # elements at a time, which stay in the CPU's cache


class _Piece(NamedTuple):
    """Whole blocks of one tensor, or the short block that ends it. With no `shape`, a tensor that travels exactly."""

    source: slice  # of the model's payload
    shape: tuple[int, int] | None
    scales: slice  # of the changes' payload
    levels: slice


def _shapes(count: int) -> Iterator[tuple[int, int]]:
    whole = count - count % _BLOCK
    yield from ((min(_PIECE, whole - first) // _BLOCK, _BLOCK) for first in range(0, whole, _PIECE))
    if count > whole:
        yield 1, count - whole


class Codec:
    def __init__(self, model: Layout, width: Width) -> None:
        self._model, self._dtype, self._pieces, self._end = model, _LEVELS[width], list[_Piece](), 0
        for spec, start in zip(model.specs, model.offsets, strict=False):
            # Rounding could take a variance below zero.
            if spec.dtype != "float32" or spec.name.endswith(VARIANCES):
                whole = slice(start, start + spec.nbytes)
                self._pieces.append(_Piece(whole, None, self._take(0), self._take(spec.nbytes)))
                continue
            for rows, length in _shapes(spec.nbytes // 4):
                source = slice(start, start := start + 4 * rows * length)
                scales, levels = self._take(4 * rows), self._take(rows * length * self._dtype.itemsize)
                self._pieces.append(_Piece(source, (rows, length), scales, levels))
        self.layout = Layout((Spec("changes", "int32", (self._end // 4,)),))

    def _take(self, nbytes: int) -> slice:
        start, self._end = self._end, self._end + nbytes + -nbytes % 4
        return slice(start, start + nbytes)

    def encode(self, base: Tensors, new: Tensors, residual: Array | None) -> tuple[Tensors, Array]:
        """The changes, and the next residual. A residual has the size of the model's payload."""
        base.layout.require_same(new.layout)
        out, top = np.zeros(self.layout.nbytes, np.uint8), np.iinfo(self._dtype).max
        left = np.zeros(-(-self._model.nbytes // 4), np.float32)
        owed, lost = None if residual is None else residual.view(np.uint8), left.view(np.uint8)
        for source, shape, scales, levels in self._pieces:
            if not shape:
                out[levels] = new.payload[source]
                continue
            change = lost[source].view(np.float32)
            with np.errstate(all="ignore"):
                np.subtract(new.payload[source].view(np.float32), base.payload[source].view(np.float32), change)
                if owed is not None:
                    change += owed[source].view(np.float32)
                change = change.reshape(shape)
                steps = np.abs(change).max(1, keepdims=True) / np.float32(top)
                steps[steps < np.finfo(np.float32).tiny] = 0
                rounded = np.rint(change / np.where(steps, steps, np.float32(1)))
                out[scales].view(np.float32)[:], out[levels].view(self._dtype)[:] = steps[:, 0], rounded.ravel()
                change -= np.multiply(rounded, steps, rounded)
            change[~np.isfinite(steps[:, 0])] = 0  # the other end refuses this update, and must not refuse the next
        return Tensors(self.layout, out), left

    def decode(self, base: Tensors, changes: Tensors) -> Tensors:
        """One product and one sum in float32, so that every machine gets the same bits."""
        out, given = np.empty(self._model.nbytes, np.uint8), changes.payload
        for source, shape, scales, levels in self._pieces:
            if not shape:
                out[source] = given[levels]
                continue
            values, steps = out[source].view(np.float32), given[scales].view(np.float32)[:, None]
            with np.errstate(all="ignore"):
                np.multiply(given[levels].view(self._dtype).reshape(shape), steps, values.reshape(shape))
                values += base.payload[source].view(np.float32)
        return Tensors(self._model, out)
