"""A linear layer's GEMMs, with the weight's gradient added in place."""

from typing import Any

import torch

from pretrain_engine.kernels.accumulation import buffer_of, nothing_more
from pretrain_engine.kernels.gemm import product, product_into, widened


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
        buffer = buffer_of(weight)
        if buffer is None:
            return grad_x, product(gradient.T, x).to(weight.dtype)
        product_into(buffer, gradient.T, x, "layer", add=True)
        return grad_x, nothing_more(weight)


def linear(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    result: torch.Tensor = _Linear.apply(x.flatten(0, -2), weight)
    return result.unflatten(0, x.shape[:-1])
