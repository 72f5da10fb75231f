"""What a GPU would do in many passes over memory, in plain operations of which `torch.compile` makes one or two."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, wraps
from typing import Any

import torch
import torch.nn.functional as F

_device_type: str | None = None


@contextmanager
def serving(device_type: str | None) -> Iterator[None]:
    """Inside, the kernels hand the tensors of that device to these functions."""
    global _device_type
    before, _device_type = _device_type, device_type
    try:
        yield
    finally:
        _device_type = before


def serves(tensor: torch.Tensor) -> bool:
    return tensor.device.type == _device_type


def _at_first_use[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    @cache
    def built(device_type: str | None) -> Any:  # a CPU only rehearses, and traces without building
        return torch.compile(function, backend="inductor" if device_type == "cuda" else "aot_eager")

    return wraps(function)(lambda *args, **kwargs: built(_device_type)(*args, **kwargs))


@_at_first_use
def rope(x: torch.Tensor, angles: torch.Tensor, scale: float) -> torch.Tensor:
    first, second = x.float().chunk(2, -1)
    return ((x * angles.cos() + torch.cat([-second, first], -1) * angles.sin()) * scale).to(x.dtype)


@_at_first_use
def swiglu(both: torch.Tensor, weights: torch.Tensor | None) -> torch.Tensor:
    gate, linear = both.float().chunk(2, -1)
    result = F.silu(gate) * linear
    return (result if weights is None else result * weights.unsqueeze(-1)).to(both.dtype)


@_at_first_use
def tops_and_totals(logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Each token's largest logit, and the sum of the exponentials of all that are less it."""
    top = logits.amax(1, keepdim=True).clamp(min=-1e30)  # a rank's may all be padding
    return top, (logits - top).exp().sum(1, keepdim=True)


@_at_first_use
def slopes_into(out: torch.Tensor, logits: torch.Tensor, *by_token: torch.Tensor) -> None:
    """Softmax less one-hot, weighed. `by_token` are the tops, the totals, the labels' columns and the weights."""
    top, total, label, weight = by_token
    is_label = torch.arange(logits.size(1), device=logits.device) == label
    out.copy_(((logits - top).exp() / total - is_label.float()) * weight)


def in_fp8(tensor: torch.Tensor, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """The numbers, and what to multiply them by."""
    largest = torch.finfo(dtype).max
    scale = tensor.abs().amax().float().clamp(min=1e-12) / largest
    return (tensor.float() / scale).clamp(-largest, largest).to(dtype), scale


@_at_first_use
def in_fp8_both_ways(tensor: torch.Tensor, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The same, with the transpose before the scale."""
    small, scale = in_fp8(tensor, dtype)
    return small, small.T.contiguous(), scale
