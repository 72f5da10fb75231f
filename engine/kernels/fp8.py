"""A linear layer's three GEMMs in FP8, each tensor scaled by its current largest magnitude."""

from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.compiler import is_compiling

from pretrain_engine.kernels import compiled
from pretrain_engine.kernels.accumulation import buffer_of, compiled_call, set_aside, sink_of, weight_of
from pretrain_engine.kernels.gemm import product
from pretrain_engine.kernels.linear import with_rows_of
from pretrain_engine.kernels.opaque import opaque, own_result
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
    if not is_compiling() and serves(Kernel.COMPILED_FP8_CASTS):
        small, transposed, scale = compiled.in_fp8_both_ways(tensor.detach(), dtype)
    else:
        small, scale = compiled.in_fp8(tensor, dtype)
        transposed = small.T if small.is_cpu else small.T.contiguous()
    return Cast((small, scale), (transposed, scale))


def cast_weight(weight: torch.Tensor) -> Cast:
    casts: dict[torch.Tensor, Cast] | None = active().fp8_weights
    if casts is None or not isinstance(weight, torch.nn.Parameter):
        return _cast(weight.detach(), _VALUES)
    if weight not in casts:
        casts[weight] = _cast(weight.detach(), _VALUES)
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


@opaque(lambda handle, gradient, gradient_scale, x, x_scale, token: token.new_empty(()))
def _add_fp8_weight_gradient(
    handle: torch.Tensor,
    gradient: torch.Tensor,
    gradient_scale: torch.Tensor,
    x: torch.Tensor,
    x_scale: torch.Tensor,
    token: torch.Tensor,
) -> torch.Tensor:
    """Both matrices are transposed. Returns the token's gradient."""
    weight = weight_of(handle)
    buffer = buffer_of(weight)
    # The GEMM cannot add to its result, and a GPU adds FP32 to FP32 much faster than it adds BF16 to it.
    dtype = weight.dtype if buffer is None else buffer.dtype
    result = _product((gradient, gradient_scale), (x, x_scale), weight.shape, dtype)
    if buffer is None:
        set_aside(weight, result)
    else:
        buffer.add_(result)
    return token.new_empty(())


class _Fp8Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: torch.Tensor,
        weight: torch.Tensor,
        transposed: torch.Tensor,
        scale: torch.Tensor,
        outputs: int,
        handle: Any,
        token: Any,
    ) -> torch.Tensor:
        x8 = _cast(x, _VALUES)
        ctx.save_for_backward(*x8.transposed, transposed, scale, token)
        ctx.handle = handle
        ctx.shape = x.shape
        return own_result(_product(x8.plain, (weight, scale), (len(x), outputs), x.dtype, is_forward=True))

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        x8, x_scale, weight_transposed, weight_scale, token = ctx.saved_tensors
        plain, transposed = _cast(gradient, _GRADIENTS)
        grad_x = _product(plain, (weight_transposed, weight_scale), ctx.shape, gradient.dtype)
        grad_token = None
        if ctx.handle is not None:
            grad_token = _add_fp8_weight_gradient(ctx.handle, *transposed, x8, x_scale, token)
        return grad_x, None, None, None, None, None, grad_token


def fp8_linear(x: torch.Tensor, weight: Any) -> torch.Tensor:
    """`x @ weight.T`."""
    if x.numel() == 0:  # an expert that got no token: there is no largest magnitude
        return F.linear(x, weight)
    if not is_compiling():
        cast = cast_weight(weight)
    elif compiled_call.is_running:
        cast = weight.fp8_cast  # the layer has put it there, since a graph cannot look into the step's cache
    else:
        cast = _cast(weight.detach(), _VALUES)
    (plain, scale), (transposed, _) = cast
    return with_rows_of(x, _Fp8Linear.apply(x.flatten(0, -2), plain, transposed, scale, len(weight), *sink_of(weight)))
