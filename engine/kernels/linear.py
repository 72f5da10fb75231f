"""Megatron's parallel linear layers around another GEMM: FP8, or one that adds its weight's gradient in place."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from megatron.core import tensor_parallel

from pretrain_engine.kernels.accumulation import buffer_of, nothing_more
from pretrain_engine.kernels.gemm import product, product_into, widened

type Gemm = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]  # x @ weight.T


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(x, weight)
        return product(x, weight.T).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
        x, weight = ctx.saved_tensors
        gradient = widened(gradient)
        grad_x = product(gradient, weight).to(x.dtype)
        if not ctx.needs_input_grad[1]:
            return grad_x, None
        if (buffer := buffer_of(weight)) is None:
            return grad_x, product(gradient.T, x).to(weight.dtype)
        product_into(buffer, gradient.T, x, "layer", add=True)
        return grad_x, nothing_more(weight)


def linear(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    result: torch.Tensor = _Linear.apply(x.flatten(0, -2), weight)
    return result.unflatten(0, x.shape[:-1])


@cache
def with_gemm(layer: type, gemm: Gemm) -> type:
    """A subclass of `ColumnParallelLinear` or `RowParallelLinear`."""

    class Linear(layer):
        def _forward_impl(
            self,
            input: torch.Tensor,
            weight: torch.Tensor,
            bias: torch.Tensor | None,
            allreduce_dgrad: bool,
            sequence_parallel: bool,
            **options: Any,
        ) -> Any:
            if gemm is linear and input.is_cuda and (sequence_parallel or allreduce_dgrad):
                # Megatron's own hides the exchange behind its products, and keeps only its share of the input.
                exchanges = {"allreduce_dgrad": allreduce_dgrad, "sequence_parallel": sequence_parallel}
                return super()._forward_impl(input=input, weight=weight, bias=bias, **exchanges, **options)
            if sequence_parallel:
                input = tensor_parallel.gather_from_sequence_parallel_region(input, group=self.tp_group)
            elif allreduce_dgrad:
                input = tensor_parallel.copy_to_tensor_model_parallel_region(input, group=self.tp_group)
            output = gemm(input, weight)
            return output if bias is None else output + bias

    Linear.__name__ = Linear.__qualname__ = layer.__name__
    return Linear
