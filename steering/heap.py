"""Hands the heap's holes back to the system."""

import ctypes
import platform


def trim_heap() -> None:
    """Packing weights leaves holes, and so does freeing a model, which glibc would keep."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
