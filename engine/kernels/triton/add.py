"""Adds 16-bit numbers to FP32 ones with wide loads. For mixed types, torch's kernel loads them one by one."""

import torch
import triton
import triton.language as tl

_BLOCK = 2048


@triton.jit
def _add(total, values, count, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    is_inside = at < count
    tl.store(total + at, tl.load(total + at, is_inside) + tl.load(values + at, is_inside).to(tl.float32), is_inside)


def add_to(total: torch.Tensor, values: torch.Tensor) -> None:
    """Both are contiguous."""
    _add[(triton.cdiv(total.numel(), _BLOCK),)](total, values, total.numel(), _BLOCK)
