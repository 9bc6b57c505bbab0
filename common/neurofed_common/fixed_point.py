"""Numbers as integers that wrap around, so that masks can be added to them, and cancel exactly in a sum."""

import math
from collections.abc import Iterable, Iterator

from neurofed_common.tensors import Layout, Spec

FIGURE_BYTES = 32
_RING, _ONE = 2 ** (8 * FIGURE_BYTES), 2**96
BLOCK = 2**16  # elements at a time, which stay in the CPU's cache


def from_figures(figures: Iterable[float]) -> list[int]:
    return [round(figure * _ONE) for figure in figures]


def to_bytes(numbers: Iterable[int]) -> bytes:
    return b"".join((number % _RING).to_bytes(FIGURE_BYTES, "little") for number in numbers)


def from_bytes(content: bytes) -> Iterator[int]:
    for start in range(0, len(content), FIGURE_BYTES):
        yield int.from_bytes(content[start : start + FIGURE_BYTES], "little", signed=True)


def sum_of_figures(contents: Iterable[bytes]) -> list[float]:
    total = to_bytes(map(sum, zip(*map(from_bytes, contents), strict=True)))
    return [number / _ONE for number in from_bytes(total)]


def masked_layout(model: Layout) -> Layout:
    """32 bits for each of the model's elements."""
    return Layout((Spec("masked", "int32", (sum(math.prod(spec.shape) for spec in model.specs),)),))


def quantum(peak: float) -> float:
    """For a tensor whose sum cannot pass `peak`. The bit that is spare takes up every site's rounding."""
    return peak / 2**30 or 1
