"""A linear layer's GEMMs. The weight's gradient is added in place, and tp's exchanges hide behind the GEMMs."""

from typing import Any

import torch
import torch.distributed as dist

from pretrain_engine.kernels.accumulation import buffer_of, set_aside, sink_of, weight_of
from pretrain_engine.kernels.exchanges import Group, process_group
from pretrain_engine.kernels.gemm import product, product_into, widened
from pretrain_engine.kernels.opaque import opaque, own_result


@opaque(lambda handle, gradient, x, token: token.new_empty(()))
def _add_weight_gradient(
    handle: torch.Tensor, gradient: torch.Tensor, x: torch.Tensor, token: torch.Tensor
) -> torch.Tensor:
    """Returns the token's gradient."""
    weight = weight_of(handle)
    buffer = buffer_of(weight)
    if buffer is None:
        set_aside(weight, product(gradient.T, x))
    else:
        product_into(buffer, gradient.T, x, "layer", add=True)
    return token.new_empty(())


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor, handle: Any, token: Any) -> torch.Tensor:
        ctx.save_for_backward(None if handle is None else x, weight, token)
        ctx.handle = handle
        return own_result(product(x, weight.T).to(x.dtype))

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        x, weight, token = ctx.saved_tensors
        wide = widened(gradient)
        grad_x = product(wide, weight).to(gradient.dtype)
        if ctx.handle is None:
            return grad_x, None, None, None
        return grad_x, None, None, _add_weight_gradient(ctx.handle, wide, x, token)


def linear(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """`x @ weight.T`."""
    return with_rows_of(x, _Linear.apply(x.flatten(0, -2), weight, *sink_of(weight)))


def with_rows_of(x: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
    """Restores the leading axes. A matrix stays no view, since Megatron's experts add to it in place."""
    if x.dim() == 2:
        return result
    return result.unflatten(0, (-1, *x.shape[1:-1]))


@opaque(lambda gradient, x, weight, handle, token, *_: (x.new_empty(x.shape), token.new_empty(())))
def _gradients_over_tp(
    gradient: torch.Tensor,
    x: torch.Tensor,
    weight: torch.Tensor,
    handle: torch.Tensor,
    token: torch.Tensor,
    is_sequence_split: bool,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Of the input and of the token. It is one operation, so that the compiler cannot undo its order."""
    group = process_group("tp")
    x = x.detach().contiguous()
    wide = widened(gradient)
    if is_sequence_split:
        whole = x.new_empty(len(gradient), x.size(1))
        gathering = dist.all_gather_into_tensor(whole, x, group, async_op=True)
        partial_sums = product(wide, weight).to(x.dtype)
        gathering.wait()
        grad_x = torch.empty_like(x)
        summing = dist.reduce_scatter_tensor(grad_x, partial_sums, group=group, async_op=True)
    else:
        whole = x
        grad_x = product(wide, weight).to(x.dtype)
        summing = dist.all_reduce(grad_x, group=group, async_op=True)
    grad_token = _add_weight_gradient(handle, wide, whole, token)
    summing.wait()
    return grad_x, grad_token


class _LinearOverTp(torch.autograd.Function):
    """Under sequence parallelism it keeps only this rank's part of the input, and gathers that again."""

    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, weight: torch.Tensor, handle: Any, token: Any, whole: torch.Tensor
    ) -> torch.Tensor:
        ctx.save_for_backward(x, weight, token)
        ctx.handle = handle
        ctx.is_sequence_split = len(whole) > len(x)
        return own_result(product(whole, weight.T).to(x.dtype))

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        x, weight, token = ctx.saved_tensors
        grad_x, grad_token = _gradients_over_tp(gradient, x, weight, ctx.handle, token, ctx.is_sequence_split)
        return grad_x, None, None, grad_token, None


def for_all_ranks(x: torch.Tensor, tp: Group, *, is_sequence_split: bool) -> torch.Tensor:
    """Takes a tensor from the residual stream to where each tp rank has all tokens, and its own heads or columns."""
    return tp.all_gather(x) if is_sequence_split else tp.copy(x)


def linear_over_tp(x: torch.Tensor, weight: torch.Tensor, tp: Group, *, is_sequence_split: bool) -> torch.Tensor:
    """`linear(for_all_ranks(x), weight)`."""
    if tp.size == 1 or not (weight.requires_grad and torch.is_grad_enabled()):
        return linear(for_all_ranks(x, tp, is_sequence_split=is_sequence_split), weight)
    rows = x.flatten(0, -2)
    whole = tp.all_gather(rows.detach()) if is_sequence_split else rows.detach()
    return with_rows_of(x, _LinearOverTp.apply(rows, weight, *sink_of(weight), whole))
