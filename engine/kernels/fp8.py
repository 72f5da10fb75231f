"""A linear layer's three GEMMs in FP8, each tensor scaled by its current largest magnitude."""

from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from pretrain_engine.kernels import compiled
from pretrain_engine.kernels.capturing import is_capturing
from pretrain_engine.kernels.gemm import product
from pretrain_engine.runtime.fast_kernels import Kernel, active, changed, serves

_VALUES = torch.float8_e4m3fn
_GRADIENTS = torch.float8_e5m2  # less precision and more range
_ALIGNMENT = 16  # of every dimension, for cuBLAS

type Scaled = tuple[torch.Tensor, torch.Tensor]  # FP8 numbers, and what to multiply them by


class Cast(NamedTuple):
    """A matrix and its transpose, padded with zeros to the GEMM's alignment."""

    plain: Scaled
    transposed: Scaled


def weights_cast_once() -> AbstractContextManager[None]:
    """Around a step, in which each weight has one value for all micro-batches."""
    return changed(fp8_weights={})


def _cast(tensor: torch.Tensor, dtype: torch.dtype) -> Cast:
    rows, columns = tensor.shape
    if rows % _ALIGNMENT or columns % _ALIGNMENT:
        tensor = F.pad(tensor, (0, -columns % _ALIGNMENT, 0, -rows % _ALIGNMENT))
    if serves(Kernel.COMPILED_FP8_CASTS):
        small, transposed, scale = compiled.in_fp8_both_ways(tensor.detach(), dtype)
    else:
        small, scale = compiled.in_fp8(tensor, dtype)
        transposed = small.T if small.is_cpu else small.T.contiguous()
    return Cast((small, scale), (transposed, scale))


def _cast_weight(weight: torch.Tensor) -> Cast:
    casts: dict[torch.Tensor, Cast] | None = active().fp8_weights
    if casts is None or not isinstance(weight, torch.nn.Parameter) or weight.is_cpu or is_capturing(weight):
        return _cast(weight, _VALUES)
    if weight not in casts:
        casts[weight] = _cast(weight, _VALUES)
    return casts[weight]


def scaled_product(a: Scaled, b: Scaled, dtype: torch.dtype, is_forward: bool) -> torch.Tensor:
    """`a @ b.T`. Sums of gradients need more bits than the tensor cores' own."""
    return torch._scaled_mm(
        a[0].contiguous(), b[0].contiguous().T, a[1], b[1], out_dtype=dtype, use_fast_accum=is_forward
    )


def emulated_product(a: Scaled, b: Scaled, dtype: torch.dtype, is_forward: bool) -> torch.Tensor:
    """The same numbers from an FP32 GEMM, which a CPU runs far faster."""
    return product(a[0].float(), b[0].float().T).mul_(a[1] * b[1]).to(dtype)


def _product(a: Scaled, b: Scaled, shape: Any, dtype: torch.dtype, is_forward: bool = False) -> torch.Tensor:
    result = (emulated_product if a[0].is_cpu else scaled_product)(a, b, dtype, is_forward)
    if result.shape == shape:
        return result
    return result[: shape[0], : shape[1]].contiguous()


class _Fp8Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        x8 = _cast(x, _VALUES)
        ctx.save_for_backward(*x8.transposed, weight)
        return _product(x8.plain, _cast_weight(weight).plain, (len(x), len(weight)), x.dtype, is_forward=True)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
        x8, x_scale, weight = ctx.saved_tensors
        plain, transposed = _cast(gradient, _GRADIENTS)
        grad_x = _product(plain, _cast_weight(weight).transposed, (len(gradient), weight.size(1)), gradient.dtype)
        if not ctx.needs_input_grad[1]:
            return grad_x, None
        return grad_x, _product(transposed, (x8, x_scale), weight.shape, weight.dtype)


def fp8_linear(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """`x @ weight.T`."""
    if x.numel() == 0:  # an expert that got no token: there is no largest magnitude
        return F.linear(x, weight)
    result: torch.Tensor = _Fp8Linear.apply(x.flatten(0, -2), weight)
    return result.unflatten(0, x.shape[:-1])
