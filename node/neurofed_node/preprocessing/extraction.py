"""Brain extraction, by deepbet (Fisch et al. 2024)."""

import threading
import warnings
from typing import Any

import numpy as np
from numpy.typing import NDArray

from neurofed_node.anatomy.volume import UnusableScanError, Volume

Mask = NDArray[np.bool_]

_per_thread = threading.local()  # deepbet keeps the scan in hand on its object


def _deepbet() -> Any:
    if not hasattr(_per_thread, "extractor"):
        import torch
        from deepbet.bet import BrainExtraction

        torch.set_num_threads(1)
        with warnings.catch_warnings(action="ignore"):  # of TorchScript's deprecation
            _per_thread.extractor = BrainExtraction(no_gpu=True)
        for network in (_per_thread.extractor.model, _per_thread.extractor.bbox_model):
            network.to(memory_format=torch.channels_last_3d)
    return _per_thread.extractor


def extract_brain(volume: Volume) -> Mask:
    extractor = _deepbet()
    try:
        return np.asarray(extractor.postprocess(extractor.run_model(volume.data) > 0.5))
    except (AssertionError, ValueError):  # its two ways of saying that the mask is empty
        raise UnusableScanError("no brain was found in it") from None
