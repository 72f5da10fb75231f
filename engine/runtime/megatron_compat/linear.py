"""Megatron's parallel linear layers around another GEMM. They have no extension point for that."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from megatron.core import tensor_parallel

type Gemm = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]  # x @ weight.T


@cache
def with_gemm(layer: type, gemm: Gemm, *, is_plain: bool) -> type:
    """A subclass of `ColumnParallelLinear` or `RowParallelLinear`. `is_plain`: Megatron's own GEMM would do too."""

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
            if is_plain and input.is_cuda and (sequence_parallel or allreduce_dgrad):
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
