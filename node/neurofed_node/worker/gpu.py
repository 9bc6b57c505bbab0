"""How busy and how full the GPU is."""

import functools
from typing import Any

import pynvml
import torch

from neurofed_common.v1.node_pb2 import Gpu


@functools.cache
def _card() -> Any:
    pynvml.nvmlInit()
    # By UUID, since the driver and CUDA number the cards differently.
    return pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(0).uuid}")


def read_gpu() -> Gpu | None:
    """Asks the driver and not CUDA, so it never disturbs training. None where it does not say, as for a MIG slice."""
    try:
        memory, rates = pynvml.nvmlDeviceGetMemoryInfo(_card()), pynvml.nvmlDeviceGetUtilizationRates(_card())
    except pynvml.NVMLError:
        return None
    return Gpu(utilisation=rates.gpu / 100, memory_used_bytes=memory.used, memory_total_bytes=memory.total)
