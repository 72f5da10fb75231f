"""Has glibc keep the memory that a step frees, for the next one.

Left alone, it gives activations back to the system after each micro-batch, and they are faulted in again page by
page. This is the one change that outlasts a run, since glibc cannot be told to go back to its own choice.
"""

import ctypes
import os

_TRIM_THRESHOLD = -1
_MMAP_THRESHOLD = -3
_LARGEST_REUSED = 2**25  # bytes; glibc allows no more
_MOST_KEPT = 2**30


def reuse_freed_memory() -> None:
    """Unless the user has set glibc's allocator up themselves."""
    is_set_up = any(name.startswith("MALLOC_") or name == "GLIBC_TUNABLES" for name in os.environ)
    set_option = getattr(ctypes.CDLL(None), "mallopt", None)
    if not is_set_up and set_option:
        set_option(_MMAP_THRESHOLD, _LARGEST_REUSED)
        set_option(_TRIM_THRESHOLD, _MOST_KEPT)
