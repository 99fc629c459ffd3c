"""Keeps a long-running agent's memory close to what it holds."""

import ctypes
import os

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


def prepare() -> None:
    """Call before NumPy and Arrow load. Their own allocators round up to huge pages."""
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    os.environ.setdefault("NUMPY_MADVISE_HUGEPAGE", "0")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if hasattr(libc := ctypes.CDLL(None), "mallopt"):
        libc.mallopt(_M_ARENA_MAX, 1)
        # Left to itself, malloc learns to keep a diagnosis's large arrays in the heap for good.
        libc.mallopt(_M_MMAP_THRESHOLD, 512 << 10)
        libc.mallopt(_M_TRIM_THRESHOLD, 2 << 20)


def give_back() -> None:
    if hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)
