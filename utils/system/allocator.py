"""Allocator options for the processes that this project starts. No library call sets them."""

import ctypes
import platform

M_TRIM_THRESHOLD = -1
M_MMAP_MAX = -4


def configure_allocator() -> None:
    """Make glibc keep freed memory for reuse for the rest of the process's life.

    By default it unmaps each large tensor, and the next step page-faults the memory in again.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, -1)
