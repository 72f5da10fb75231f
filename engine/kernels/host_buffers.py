"""Large FP32 buffers on the CPU, kept for the length of a run.

The system takes a block this large back as soon as it is freed, and clears it again for the next micro-batch.
"""

import math
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

_CACHE_LINE = 64  # bytes

_spare: deque[torch.Tensor] = deque(maxlen=0)


@contextmanager
def kept() -> Iterator[None]:
    global _spare
    before, _spare = _spare, deque(maxlen=2)  # the head's logits, and its weight's gradient
    try:
        yield
    finally:
        _spare = before


def take(*shape: int) -> torch.Tensor:
    """Of any content. numpy asks the system for huge pages, in which a walk down a column is much faster."""
    for place, buffer in enumerate(_spare):
        if buffer.shape == shape:
            del _spare[place]
            return buffer
    block = np.empty(4 * (count := math.prod(shape)) + _CACHE_LINE, np.uint8)
    aligned = np.frombuffer(block.data, np.float32, count, -block.ctypes.data % _CACHE_LINE)
    with torch.inference_mode(False):
        return torch.from_numpy(aligned.reshape(shape))


def give_back(buffer: torch.Tensor) -> None:
    """Nothing may read it afterwards. A GPU's is left to its allocator."""
    if buffer.is_cpu:
        _spare.append(buffer)
