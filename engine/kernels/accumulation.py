"""Lets a backward pass add a weight's gradient straight to DDP's buffer, with no tensor of that size in between."""

from typing import Any

import torch
import torch.nn.functional as F


def buffer_of(weight: torch.Tensor) -> torch.Tensor | None:
    """Where to add, during a backward pass. None where the gradient must go through autograd."""
    buffer = getattr(weight, "main_grad", None)
    is_hooked = weight._backward_hooks or weight._post_accumulate_grad_hooks
    is_watched = is_hooked or not torch.autograd._is_checkpoint_valid()  # the latter: `autograd.grad`
    if buffer is not None and buffer.dtype == torch.float32 and not is_watched:
        return buffer
    return None


def nothing_more(weight: torch.Tensor) -> torch.Tensor:
    """What to return as that gradient: a zero that costs nothing to add.

    DDP needs one, to know that the weight is ready. Megatron's own mark for this, `grad_added_to_main_grad`, would
    also drop what any other use of the weight contributes, such as a penalty in the user's loss.
    """
    return torch.empty(weight.shape, dtype=weight.dtype, device=weight.device, layout=torch.sparse_coo)


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: torch.Tensor, table: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(ids, table)
        return F.embedding(ids, table)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[None, torch.Tensor]:
        ids, table = ctx.saved_tensors
        buffer = buffer_of(table)
        if buffer is None:
            return None, torch.ops.aten.embedding_dense_backward(gradient, ids, len(table), -1, False)
        ids = ids.flatten()
        rows = gradient.flatten(0, -2).float()
        if buffer.is_cpu:  # each device has one call that adds in a fixed order
            buffer.index_add_(0, ids, rows)
        else:
            buffer.index_put_((ids,), rows, accumulate=True)
        return None, nothing_more(table)


def embedding(ids: torch.Tensor, table: torch.Tensor) -> torch.Tensor:
    """Its backward pass adds a micro-batch's rows, and not a whole table that is mostly zeros."""
    rows: torch.Tensor = _Embedding.apply(ids, table)
    return rows
