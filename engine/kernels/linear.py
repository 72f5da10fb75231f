"""Megatron's parallel linear layers around another GEMM: FP8, or FP32 for 16-bit weights on a CPU."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel

from pretrain_engine.kernels.gemm import widened

type Gemm = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]  # x @ weight.T


def widened_linear(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return F.linear(widened(x), widened(weight)).to(x.dtype)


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
