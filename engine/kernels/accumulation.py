"""Lets a backward pass add a weight's gradient straight to DDP's buffer, with no tensor of that size in between.

A kernel adds that gradient as a side effect, which neither autograd nor the compiler sees. So it also takes a token,
a scalar that autograd believes to be computed from the weight, and returns a gradient for that. The token's own
backward pass then tells DDP that the weight is done.
"""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
import torch.nn.functional as F
from torch.compiler import is_compiling

# A compiled graph gets a weight's handle, and not its buffer. It would copy a buffer that is not aligned, and it would
# take the additions of other layers for a change to a tensor that it has saved.
_WEIGHT_OF_HANDLE: WeakValueDictionary[int, torch.Tensor] = WeakValueDictionary()
# The call of a compiled layer that is under way, and the one token of all its weights.
compiled_call = SimpleNamespace(is_running=False, token=None)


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


class GradientSink(NamedTuple):
    """What a kernel's `torch.autograd.Function` takes beside its weight. Both are None if that needs no gradient."""

    handle: torch.Tensor | None  # for `weight_of`
    token: torch.Tensor | None


def sink_of(weight: Any) -> GradientSink:
    if not (weight.requires_grad and torch.is_grad_enabled()):
        return GradientSink(None, None)
    if not is_compiling():
        return GradientSink(weight, token_of([weight]))
    if compiled_call.token is not None and hasattr(weight, "handle"):
        return GradientSink(weight.handle, compiled_call.token)
    sink: GradientSink = _sink_in_a_users_graph(weight)
    return sink


@torch.compiler.disable
def _sink_in_a_users_graph(weight: Any) -> GradientSink:
    give_handle(weight)
    return GradientSink(weight.handle, token_of([weight]))


def give_handle(weight: Any) -> None:
    """A handle stays on the host, so reading it stops no GPU."""
    if _WEIGHT_OF_HANDLE.get(id(weight)) is not weight:
        _WEIGHT_OF_HANDLE[id(weight)] = weight
        weight.handle = torch.tensor([id(weight)], device="cpu")


def weight_of(handle: torch.Tensor) -> torch.Tensor:
    """Outside a compiled graph, a weight is its own handle."""
    if handle.dtype == torch.int64:
        return _WEIGHT_OF_HANDLE[handle.tolist()[0]]
    return handle


def token_of(weights: Sequence[torch.Tensor]) -> torch.Tensor:
    token: torch.Tensor = _Token.apply(*weights)
    return token


def set_aside(weight: torch.Tensor, gradient: torch.Tensor) -> None:
    """For a gradient without a `buffer_of`. The token hands it to autograd."""
    earlier = _take_set_aside(weight)
    total = gradient if earlier is None else earlier + gradient
    vars(weight)["gradient_set_aside"] = (torch._C._current_graph_task_id(), total)


def _take_set_aside(weight: torch.Tensor) -> torch.Tensor | None:
    """An earlier backward pass that did not ask for this weight may have left one."""
    backward_pass, gradient = vars(weight).pop("gradient_set_aside", (None, None))
    return gradient if backward_pass == torch._C._current_graph_task_id() else None


class _Token(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *weights: torch.Tensor) -> torch.Tensor:
        ctx.weights = weights
        return weights[0].new_empty(())

    @staticmethod
    def backward(ctx: Any, _gradient: torch.Tensor) -> tuple[torch.Tensor, ...]:
        gradients = []
        for weight in ctx.weights:
            gradient = _take_set_aside(weight)
            gradients.append(nothing_more(weight) if gradient is None else gradient.to(weight.dtype))
        return tuple(gradients)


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
