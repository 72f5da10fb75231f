"""Triton kernels for what a GPU would otherwise do in many passes over memory. They compute in FP32."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

_device_type: str | None = None


@contextmanager
def serving(device_type: str | None) -> Iterator[None]:
    """Inside, these kernels take the tensors of that device. Triton's interpreter runs them on "cpu"."""
    global _device_type
    before, _device_type = _device_type, device_type
    try:
        yield
    finally:
        _device_type = before


def serves(tensor: torch.Tensor) -> bool:
    return tensor.device.type == _device_type
