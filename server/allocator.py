"""When glibc keeps freed memory, and when it hands it back."""

import ctypes
import platform

_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD = -1, -2, -3


def keep_freed_memory() -> None:
    """glibc hands large blocks back at once, so each layer of a long prompt faults them in anew."""
    if platform.libc_ver()[0] == "glibc":
        for setting, mebibytes in ((_TRIM_THRESHOLD, 128), (_TOP_PAD, 64), (_MMAP_THRESHOLD, 32)):
            ctypes.CDLL(None).mallopt(setting, mebibytes << 20)


def release_freed_memory() -> None:
    """Hand back the holes that packing a model's weights leaves in the heap."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
