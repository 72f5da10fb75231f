"""Megatron's parallel linear layers around another GEMM: FP8, or the CPU's fastest."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from megatron.core import tensor_parallel

from pretrain_engine.kernels.gemm import cpu_product

type Gemm = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]  # x @ weight.T


class _CpuLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(x, weight)
        return cpu_product(x, weight.T).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        x, weight = ctx.saved_tensors
        gradient = gradient.float()
        return cpu_product(gradient, weight).to(x.dtype), cpu_product(gradient.T, x).to(weight.dtype)


def cpu_linear(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    product: torch.Tensor = _CpuLinear.apply(x.flatten(0, -2), weight)
    return product.unflatten(0, x.shape[:-1])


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
            **_: Any,
        ) -> torch.Tensor:
            if sequence_parallel:
                input = tensor_parallel.gather_from_sequence_parallel_region(input, group=self.tp_group)
            elif allreduce_dgrad:
                input = tensor_parallel.copy_to_tensor_model_parallel_region(input, group=self.tp_group)
            output = gemm(input, weight)
            return output if bias is None else output + bias

    Linear.__name__ = Linear.__qualname__ = layer.__name__
    return Linear
