"""Settings for a process that does nothing but train."""

import ctypes
import platform

import torch

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h


def dedicate_process(threads: int | None) -> None:
    if threads:
        torch.set_num_threads(threads)
    if platform.libc_ver()[0] == "glibc":
        # glibc hands each large block back to the kernel, so every step would fault its feature maps in again.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
