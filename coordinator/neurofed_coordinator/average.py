"""The weighted mean of spooled updates, in memory that does not grow with the number of sites."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from neurofed_common.tensors import Layout, Tensors

_BLOCK = 2**15  # elements: the running sum stays in the CPU's cache


def weighted_mean(layout: Layout, updates: Sequence[tuple[Path, int]]) -> Tensors:
    """Average payload files, each with its weight, in the order given, so that the result repeats bit for bit.

    Floats are summed in float64, so a float32 that no site changed comes back unchanged. Integers,
    such as BatchNorm's counters, are averaged exactly and rounded to the nearest.
    """
    payload = np.empty(layout.nbytes, np.uint8)
    total_weight = sum(weight for _, weight in updates)
    with ExitStack() as stack:
        files = [(stack.enter_context(path.open("rb", buffering=0)), weight) for path, weight in updates]
        for dtype, start, stop in layout.stretches():
            mean = payload[start:stop].view(dtype)
            wide = np.float64 if dtype.kind == "f" else object
            for first in range(0, len(mean), _BLOCK):
                block = mean[first : first + _BLOCK]  # also the buffer that each site's part is read into
                total = np.zeros(len(block), wide)
                for file, weight in files:
                    if file.readinto(block.data) != block.nbytes:
                        raise OSError(f"{file.name} is shorter than when it was verified")
                    part = block.astype(wide)
                    part *= weight
                    total += part
                block[:] = total / total_weight if dtype.kind == "f" else (total + total_weight // 2) // total_weight
    return Tensors(layout, payload)
