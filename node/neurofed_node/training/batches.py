"""From cached volumes to batches on the device."""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_BATCHES_AHEAD = 2
_LOG_GAMMA = 0.15  # exponents from 0.86 to 1.16
_VOLUME = (2, 3, 4)


def epoch(count: int, batch_size: int, rng: np.random.Generator | None) -> NDArray[np.int64]:
    """Rows of indices, all of one length, shuffled by `rng`. A few scans come twice to fill the last row.

    A small last batch would upset BatchNorm, and a CUDA graph needs one shape.
    """
    steps = math.ceil(count / batch_size)
    return np.resize(rng.permutation(count) if rng else np.arange(count), (steps, max(2, math.ceil(count / steps))))


def load(batches: Iterable[Sequence[Path]], device: torch.device) -> Iterator[Tensor]:
    """Float32 batches (N, channels, X, Y, Z). Nothing waits for the GPU, so the next is read while it works."""
    on_gpu, copies = device.type == "cuda", deque[torch.cuda.Event]()
    for paths in batches:
        volumes = [np.load(path, mmap_mode="r") for path in paths]
        host = torch.empty((len(paths), *volumes[0].shape), dtype=torch.float16, pin_memory=on_gpu)
        np.stack(volumes, out=host.numpy())
        batch = host.to(device, non_blocking=True).float()
        if on_gpu:
            copies.append(torch.cuda.current_stream().record_event())
            if len(copies) > _BATCHES_AHEAD:  # or the whole epoch would pile up in pinned memory
                copies.popleft().synchronize()
        yield batch


def augment(batch: Tensor, reach: int, rng: np.random.Generator) -> Tensor:
    """Flip half the scans left to right, shift each by up to `reach` voxels, and vary its contrast.

    A site has few scanners, so without the last the model would never learn to ignore contrast.
    """
    width, depth, height = batch.shape[2:]
    padded = torch.nn.functional.pad(batch - batch.amin(_VOLUME, keepdim=True), (reach,) * 6, mode="replicate")
    changed = []
    for scan in padded:
        x, y, z = rng.integers(2 * reach + 1, size=3).tolist()
        shifted = scan[:, x : x + width, y : y + depth, z : z + height] ** math.exp(
            rng.uniform(-_LOG_GAMMA, _LOG_GAMMA)
        )
        changed.append(shifted.flip(1) if rng.random() < 0.5 else shifted)
    batch = torch.stack(changed)
    spread, mean = torch.std_mean(batch, _VOLUME, keepdim=True)
    return batch.sub_(mean).div_(spread.clamp_min(1e-6))
