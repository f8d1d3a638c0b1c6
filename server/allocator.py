"""What memory Python, glibc and oneDNN keep, and when they hand it back."""

import ctypes
import gc
import os
import platform

from steering.heap import trim_heap

_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD = -1, -2, -3


def keep_freed_memory() -> None:
    """glibc hands large blocks back at once, so each layer of a long prompt faults them in anew."""
    if platform.libc_ver()[0] == "glibc":
        for setting, mebibytes in ((_TRIM_THRESHOLD, 128), (_TOP_PAD, 64), (_MMAP_THRESHOLD, 32)):
            ctypes.CDLL(None).mallopt(setting, mebibytes << 20)


def keep_few_kernels() -> None:
    """oneDNN keeps a kernel of half a megabyte for each of the last 1,024 shapes of a product.

    Steps come in every size, so memory would creep up for hours. Making one again takes under a
    millisecond. This must run before the first product.
    """
    for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):  # and torch's own
        os.environ.setdefault(variable, "128")


def settle() -> None:
    """Free what a model's coming or going left, and spare the rest from later collections."""
    gc.unfreeze()
    gc.collect()
    gc.freeze()  # or each full collection walks all of torch and transformers, mid-stream
    gc.collect()  # or the next one waits for garbage in proportion to what is now frozen
    trim_heap()
