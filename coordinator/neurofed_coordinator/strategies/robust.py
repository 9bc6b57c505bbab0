"""The coordinate-wise median and trimmed mean (Yin et al. 2018, arXiv:1803.01498).

Sites count equally, since a size is only a site's own claim. Memory does not grow with their number.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np

from neurofed_common.strategies import Median, Trimmed
from neurofed_common.tensors import Tensors
from neurofed_coordinator.strategies.base import Arrays, FoldingStrategy, Update

_VALUES_AT_ONCE = 2**18  # over all sites


@dataclass(frozen=True)
class TrimmedMean(FoldingStrategy):
    """The median is the mean of the middle one or two."""

    settings: Median | Trimmed

    def fold(self, weights: Arrays, updates: Sequence[Update]) -> Tensors:
        layout, sites = updates[0].layout, len(updates)
        cut = (sites - 1) // 2
        if isinstance(self.settings, Trimmed):
            cut = min(cut, max(1, int(self.settings.trim * sites)))
        payload, width = np.empty(layout.nbytes, np.uint8), max(1, _VALUES_AT_ONCE // sites)
        with ExitStack() as stack:
            files = [stack.enter_context(update.path.open("rb")) for update in updates]
            for dtype, start, stop in layout.stretches():
                folded = payload[start:stop].view(dtype)
                for first in range(0, len(folded), width):
                    block = folded[first : first + width]
                    values = np.stack([np.frombuffer(file.read(block.nbytes), dtype, len(block)) for file in files], 1)
                    kept = np.sort(values)[:, cut : sites - cut]
                    # Counters take the middle value, which keeps them exact.
                    block[:] = kept.mean(1, np.float64) if dtype.kind == "f" else kept[:, kept.shape[1] // 2]
        return Tensors(layout, payload)
