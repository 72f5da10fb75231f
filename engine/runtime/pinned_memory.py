"""Host memory that a GPU copies to at full speed, and without making the host wait."""

import math
import mmap
import weakref
from collections.abc import Sequence
from typing import Any

import torch

_WORTH_PAGES = 2**20  # bytes


def host_tensor(shape: Sequence[int], dtype: torch.dtype, *, pinned: bool) -> torch.Tensor:
    """Of zeros. torch's own pinned memory comes in powers of two, so a large tensor gets pages of its own."""
    size = math.prod(shape) * dtype.itemsize
    if not pinned or size < _WORTH_PAGES:
        return torch.zeros(shape, dtype=dtype, device="cpu", pin_memory=pinned)
    pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    view = memoryview(pages)  # the tensor's storage holds this, and its end unpins the pages before they go
    tensor = torch.frombuffer(view, dtype=dtype).view(*shape)
    driver: Any = torch.cuda.cudart()
    torch.cuda.check_error(driver.cudaHostRegister(tensor.data_ptr(), size, 0))
    weakref.finalize(view, _unpin, driver, tensor.data_ptr(), pages).atexit = False
    return tensor


def _unpin(driver: Any, address: int, _pages: mmap.mmap) -> None:
    driver.cudaHostUnregister(address)
