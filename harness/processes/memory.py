"""Tunes the C library's allocator for a process that makes the same large arrays over and over."""

import ctypes

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGEST_KEPT, _MOST_KEPT = 256 << 20, 1 << 30


def reuse_freed_memory() -> None:
    """By default a large array goes back to the kernel, which zeroes each page of the next one.

    That takes over a third of a convolutional network's update on the CPU. Keeping them adds about
    a tenth to the peak.
    """
    libc = ctypes.CDLL(None)
    if libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_KEPT):
        libc.mallopt(_M_TRIM_THRESHOLD, _MOST_KEPT)
