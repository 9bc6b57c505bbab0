"""glibc's allocator, set for what a process does all day. On other systems these do nothing."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -3, -4, -8  # from malloc.h


def _set(settings: dict[int, int]) -> None:
    if platform.libc_ver()[0] == "glibc":
        for parameter, value in settings.items():
            ctypes.CDLL(None).mallopt(parameter, value)


def tune_for_transfers() -> None:
    """Chunks reuse one heap, where each of gRPC's threads would hoard its own. Whole models go back when freed."""
    _set({_ARENA_MAX: 1, _MMAP_THRESHOLD: 8 * 2**20, _TRIM_THRESHOLD: 32 * 2**20})


def tune_for_training() -> None:
    """Keep freed memory. Otherwise every step faults its feature maps in from the kernel again."""
    _set({_MMAP_MAX: 0, _TRIM_THRESHOLD: -1, _ARENA_MAX: 1})  # any arena but the first maps its large blocks anew


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """The same for a while, in a process that is somebody else's."""
    tune_for_training()
    try:
        yield
    finally:
        _set({_MMAP_MAX: 65536, _TRIM_THRESHOLD: 128 * 2**10})  # glibc's defaults
