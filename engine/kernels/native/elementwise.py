"""The compiled SwiGLU, RMSNorm and RoPE, with their gradients. They compute in FP32, and round once."""

from typing import Any

import torch
from torch.autograd.function import once_differentiable

from pretrain_engine.kernels.native.calls import WIDEST_VECTOR, by_rows, call

_BLOCK = 64  # rows whose part of the gain's gradient one thread sums


def takes(x: torch.Tensor, parts: int = 1) -> bool:
    """Whether each of a row's `parts` is whole vectors."""
    return x.is_cpu and x.dtype != torch.float64 and x.size(-1) % (parts * WIDEST_VECTOR) == 0


def _matrix(x: torch.Tensor) -> torch.Tensor:
    return by_rows(x.float().reshape(-1, x.size(-1)))


def _vector(x: torch.Tensor | None) -> torch.Tensor | None:
    return None if x is None else x.float().flatten().contiguous()


class Swiglu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, both: torch.Tensor, weights: torch.Tensor | None) -> torch.Tensor:
        ctx.save_for_backward(both, weights)
        out = both.new_empty(*both.shape[:-1], both.size(-1) // 2, dtype=torch.float32)
        rows = _matrix(out)
        call("swiglu", rows, _matrix(both), _vector(weights), *rows.shape)
        return out.to(both.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
        both, weights = ctx.saved_tensors
        rows = _matrix(both)
        slopes = _matrix(gradient)
        grad_both = rows.new_empty(rows.shape)
        grad_weights = rows.new_empty(len(rows))
        call("swiglu_backward", grad_both, grad_weights, slopes, rows, _vector(weights), *slopes.shape)
        return grad_both.view(both.shape).to(both.dtype), None if weights is None else grad_weights.view(weights.shape)


class RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, gain: torch.Tensor, eps: float) -> torch.Tensor:
        rows = _matrix(x)
        out = rows.new_empty(x.shape)
        scales = rows.new_empty(len(rows))
        call("rms_norm", _matrix(out), scales, rows, _vector(gain), float(eps), *rows.shape)
        ctx.save_for_backward(x, gain, scales)
        return out.to(x.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, None]:
        x, gain, scales = ctx.saved_tensors
        rows = _matrix(x)
        grad_x = rows.new_empty(rows.shape)
        grad_gain = rows.new_zeros(-(-len(rows) // _BLOCK), len(gain))
        call(
            "rms_norm_backward", grad_x, grad_gain, _matrix(gradient), rows, scales, _vector(gain), _BLOCK, *rows.shape
        )
        return grad_x.view(x.shape).to(x.dtype), grad_gain.sum(0).to(gain.dtype), None


def turned(x: torch.Tensor, same: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """RoPE. `x` is [sequence, batch, heads, head size], and the factors are [sequence, 1, 1, head size]."""
    out = x.new_empty(x.shape, dtype=torch.float32)
    result, heads = (each.permute(1, 2, 0, 3) for each in (out, by_rows(x.float())))
    call("rope", result, heads, _matrix(same), _matrix(other), *heads.shape[:3], x.size(3) // 2)
    return out.to(x.dtype)
