"""A linear layer's three GEMMs in FP8, alone or as one of the two around SwiGLU."""

from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.nn.functional as F
from torch.compiler import is_compiling

from pretrain_engine.kernels.accumulation import buffer_of, compiled_call, set_aside, sink_of, weight_of
from pretrain_engine.kernels.fp8_casts import GRADIENTS, VALUES, Cast, Scaled, cast, cast_input, cast_result
from pretrain_engine.kernels.gemm import product
from pretrain_engine.kernels.linear import with_rows_of
from pretrain_engine.kernels.opaque import opaque, own_result
from pretrain_engine.runtime.fast_kernels import Kernel, active, changed, serves


def weights_cast_once() -> AbstractContextManager[None]:
    """Around a step, in which each weight has one value for all micro-batches."""
    return changed(fp8_weights={})


def cast_weight(weight: Any) -> Cast:
    if is_compiling() and compiled_call.is_running:
        prepared: Cast = weight.fp8_cast  # the layer has put it there, since a graph cannot look into the step's cache
        return prepared
    if is_compiling() or not isinstance(weight, torch.nn.Parameter):
        return cast(weight, VALUES)
    casts: dict[torch.Tensor, Cast] | None = active().fp8_weights
    if casts is None:
        return cast(weight, VALUES)
    if weight not in casts:
        casts[weight] = cast(weight, VALUES)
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
    operands = (gradient, gradient_scale), (x, x_scale)
    if buffer is None:
        set_aside(weight, _product(*operands, weight.shape, weight.dtype))
    elif serves(Kernel.TRITON_FP8_ADD) and buffer.is_contiguous():
        from pretrain_engine.kernels.triton.add import add_to

        # torch's FP8 GEMM cannot add to its result. BF16 rounds 32 times as finely as the gradient's FP8 has.
        add_to(buffer, _product(*operands, weight.shape, torch.bfloat16))
    else:  # torch adds FP32 to FP32 much faster than it adds BF16 to it
        buffer.add_(_product(*operands, weight.shape, buffer.dtype))
    return token.new_empty(())


def _forward(x: Cast, weight: Cast, shape: tuple[int, int], dtype: torch.dtype) -> torch.Tensor:
    return _product((x.plain, x.scale), (weight.plain, weight.scale), shape, dtype, is_forward=True)


def _kept(x: Cast, weight: Cast, token: Any) -> tuple[Any, ...]:
    """What `_backward` needs."""
    return x.transposed, x.scale, weight.transposed, weight.scale, token


def _backward(gradient: Cast, kept: Any, handle: Any, shape: Any, dtype: torch.dtype) -> tuple[torch.Tensor, Any]:
    """The gradients of the input, which has that shape and type, and of the token."""
    x, x_scale, weight, weight_scale, token = kept
    grad_x = _product((gradient.plain, gradient.scale), (weight, weight_scale), shape, dtype)
    if handle is None:
        return grad_x, None
    return grad_x, _add_fp8_weight_gradient(handle, gradient.transposed, gradient.scale, x, x_scale, token)


class _Fp8Linear(torch.autograd.Function):
    """`x` is there to get its gradient. The GEMMs read only its cast."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, x8: Cast, weight: Cast, outputs: int, handle: Any, token: Any) -> Any:
        ctx.save_for_backward(*_kept(x8, weight, token))
        ctx.handle = handle
        ctx.shape = x.shape
        return own_result(_forward(x8, weight, (len(x), outputs), x.dtype))

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        gradient8 = cast(gradient, GRADIENTS, both_ways=ctx.handle is not None)
        grad_x, grad_token = _backward(gradient8, ctx.saved_tensors, ctx.handle, ctx.shape, gradient.dtype)
        return grad_x, None, None, None, None, grad_token


def fp8_linear(x: torch.Tensor, weight: Any, same_values: torch.Tensor | None = None) -> torch.Tensor:
    """`x @ weight.T`. `same_values` is what `x` is a copy of, if the cast should rather start from that."""
    if x.numel() == 0:  # there is no largest magnitude
        return F.linear(x, weight)
    handle, token = sink_of(weight)
    x8 = cast_input(x if same_values is None else same_values, both_ways=handle is not None)
    return with_rows_of(x, _Fp8Linear.apply(x.flatten(0, -2), x8, cast_weight(weight), len(weight), handle, token))


class _Fp8SwigluMlp(torch.autograd.Function):
    """One function, since autograd could not pass SwiGLU's gradient on in FP8."""

    @staticmethod
    def forward(
        ctx: Any,
        x: torch.Tensor,
        x8: Cast,
        up: Cast,
        down: Cast,
        width: int,
        up_handle: Any,
        down_handle: Any,
        token: Any,
    ) -> Any:
        both = _forward(x8, up, (len(x), 2 * width), x.dtype)
        inner = cast_result("swiglu", [both], VALUES, both_ways=down_handle is not None)
        ctx.save_for_backward(both, *_kept(x8, up, token), *_kept(inner, down, token))
        ctx.up_handle = up_handle
        ctx.down_handle = down_handle
        return own_result(_forward(inner, down, (len(x), x.size(1)), x.dtype))

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        both, *kept = ctx.saved_tensors
        gradient8 = cast(gradient, GRADIENTS, both_ways=ctx.down_handle is not None)
        inner_shape = (len(both), both.size(1) // 2)
        grad_inner, of_down = _backward(gradient8, kept[5:], ctx.down_handle, inner_shape, both.dtype)
        grad_both = cast_result("swiglu gradient", [both, grad_inner], GRADIENTS, both_ways=ctx.up_handle is not None)
        grad_x, grad_token = _backward(grad_both, kept[:5], ctx.up_handle, gradient.shape, both.dtype)
        if of_down is not None:
            grad_token = of_down if grad_token is None else grad_token + of_down
        return grad_x, None, None, None, None, None, None, grad_token


def fp8_swiglu_mlp(x: torch.Tensor, up: Any, down: Any, same_values: torch.Tensor | None = None) -> torch.Tensor:
    """`swiglu(x @ up.T) @ down.T`, in a compiled layer, whose weights all have one token."""
    up_handle, token = sink_of(up)
    down_handle, down_token = sink_of(down)
    token = down_token if token is None else token
    x8 = cast_input(x if same_values is None else same_values, both_ways=up_handle is not None)
    casts = x8, cast_weight(up), cast_weight(down)
    return with_rows_of(x, _Fp8SwigluMlp.apply(x.flatten(0, -2), *casts, down.size(1), up_handle, down_handle, token))
