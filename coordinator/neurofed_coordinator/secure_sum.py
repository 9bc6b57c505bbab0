"""The coordinator's half of secure aggregation (Bonawitz et al. 2017, doi:10.1145/3133956.3133982).

Each pair of sites adds and subtracts a shared mask, so only the sum over all of them means anything. No mask is
ever opened for a site that drops out, since that would show its part. The run waits for it.
"""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from neurofed_common import fixed_point, sums
from neurofed_common.errors import NeuroFedError
from neurofed_common.plan import Plan
from neurofed_common.tensors import Tensors
from neurofed_common.v1.task_pb2 import Masking, Result, Task
from neurofed_coordinator.figures import check_result

SPOILED = "The sites' masks did not cancel, so one of them is faulty. Masks hide which. The model is as it was before."


def open_figures(plan: Plan, task: Task, tensors: int, results: Mapping[str, Result]) -> tuple[Result, list[float]]:
    """The summed figures. If there are tensors, also the sum of the sites' weights, and then each tensor's peak."""
    count = len(sums.addends(plan, task, Result())) + (tensors and 1 + tensors)
    for site, result in results.items():
        if len(result.masked) != count * fixed_point.FIGURE_BYTES:
            raise NeuroFedError(f'Site "{site}" sent the wrong number of masked figures. Ask it to read its log.')
    totals = iter(fixed_point.sum_of_figures(result.masked for result in results.values()))
    try:
        summed, rest = sums.summed(plan, task, totals), list(totals)
        check_result(plan, Task(masking=Masking()), summed)
    except (ValueError, NeuroFedError):
        raise NeuroFedError(SPOILED) from None
    if rest and (rest[0] < 1 or min(rest) < 0):
        raise NeuroFedError(SPOILED)
    return summed, rest


def open_mean(model: Tensors, uploads: Sequence[Path], weight: float, peaks: Sequence[float]) -> Tensors:
    """The model, moved by the weighted mean of the sites' changes."""
    mean = Tensors(model.layout, model.payload.copy())
    part = np.empty(fixed_point.BLOCK, np.int32)
    with ExitStack() as stack:
        files = [stack.enter_context(path.open("rb")) for path in uploads]
        for array, peak in zip(mean.arrays().values(), peaks, strict=True):
            flat = array.reshape(-1)
            for first in range(0, len(flat), fixed_point.BLOCK):
                block = flat[first : first + fixed_point.BLOCK]
                total = np.zeros(len(block), np.int32)
                for file in files:
                    if file.readinto(part[: len(block)].data) != total.nbytes:
                        raise OSError(f"{file.name} is shorter than when it was verified")
                    total += part[: len(block)]
                if max(int(total.max()), -int(total.min())) > (2**30 + len(files) if peak else 0):
                    raise NeuroFedError(SPOILED)
                change = total * (fixed_point.quantum(peak) / weight)
                block += change if array.dtype.kind == "f" else change.round().astype(array.dtype)
    return mean
