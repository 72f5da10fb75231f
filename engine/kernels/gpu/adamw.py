"""AdamW's update and the 16-bit copy of the new weights, in one pass."""

from typing import Any

import torch
import triton
import triton.language as tl

_BLOCK = 1024


@triton.jit
def _update(
    weights: tl.tensor,
    gradients: tl.tensor,
    means: tl.tensor,
    squares: tl.tensor,
    copies: tl.tensor,
    count: tl.tensor,
    kept: float,
    rate: float,
    fresh1: float,
    fresh2: float,
    correction: float,
    eps: float,
    BLOCK: tl.constexpr,
) -> None:
    places = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = places < count
    gradient = tl.load(gradients + places, inside, 0)
    mean, square = tl.load(means + places, inside, 0), tl.load(squares + places, inside, 0)
    mean += fresh1 * (gradient - mean)
    square += fresh2 * (gradient * gradient - square)
    weight = tl.load(weights + places, inside, 0) * kept - rate * mean / (tl.sqrt_rn(square) * correction + eps)
    tl.store(means + places, mean, inside)
    tl.store(squares + places, square, inside)
    tl.store(weights + places, weight, inside)
    if copies is not None:
        tl.store(copies + places, weight, inside)


def update(tensors: list[torch.Tensor], copy: torch.Tensor | None, group: dict[str, Any], step: int) -> None:
    """`tensors` are the weights, their gradients and both moments: flat, and in FP32."""
    (beta1, beta2), lr, count = group["betas"], group["lr"], len(tensors[0])
    numbers = (1 - lr * group["weight_decay"], lr / (1 - beta1**step), 1 - beta1, 1 - beta2, (1 - beta2**step) ** -0.5)
    _update[(-(-count // _BLOCK),)](*tensors, copy, count, *map(float, (*numbers, group["eps"])), _BLOCK)
