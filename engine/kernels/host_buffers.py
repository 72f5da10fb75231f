"""Large FP32 buffers on the CPU, kept for the length of a run.

The system takes a block this large back as soon as it is freed, and clears it again for the next micro-batch.
"""

import math
from collections import deque

import numpy as np
import torch

from pretrain_engine.runtime.fast_kernels import active

_CACHE_LINE = 64  # bytes


def take(*shape: int) -> torch.Tensor:
    """Of any content. numpy asks the system for huge pages, in which a walk down a column is much faster."""
    caches = active().caches
    spares: deque[torch.Tensor] = caches.spare_buffers if caches else deque()
    for place, buffer in enumerate(spares):
        if buffer.shape == shape:
            del spares[place]
            return buffer
    count = math.prod(shape)
    block = np.empty(4 * count + _CACHE_LINE, np.uint8)
    aligned = np.frombuffer(block.data, np.float32, count, -block.ctypes.data % _CACHE_LINE)
    with torch.inference_mode(False):
        return torch.from_numpy(aligned.reshape(shape))


def give_back(buffer: torch.Tensor) -> None:
    """Nothing may read it afterwards. A GPU's is left to its allocator."""
    caches = active().caches
    if caches and buffer.is_cpu:
        caches.spare_buffers.append(buffer)
