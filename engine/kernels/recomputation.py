"""Selective recomputation, in the form that suits an eager layer or a compiled one. `recompute_modules` names it."""

from collections.abc import Callable
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.transformer.utils import precision_aware_checkpoint
from torch.compiler import is_compiling
from torch.utils.checkpoint import CheckpointPolicy, checkpoint

from pretrain_engine.kernels.exchanges import process_group


def is_recomputed(config: Any, name: str) -> bool:
    return bool(config.recompute_granularity == "selective" and name in config.recompute_modules)


def recomputed(function: Callable[..., Any], config: Any, *inputs: torch.Tensor) -> Any:
    """`function(*inputs)`. Only the inputs are kept for the backward pass."""
    if not torch.is_grad_enabled():
        return function(*inputs)
    if is_compiling():
        return checkpoint(function, *inputs, use_reentrant=False)
    return precision_aware_checkpoint(function, config, process_group("tp"), *inputs)


def with_recomputed_input(
    second: Callable[[torch.Tensor], torch.Tensor], first: Callable[..., torch.Tensor], *inputs: torch.Tensor
) -> torch.Tensor:
    """`second(first(*inputs))`. What `first` returns is not kept for the backward pass, though `second` needs it."""
    if not torch.is_grad_enabled():
        return second(first(*inputs))
    if is_compiling():
        # The copy, which the compiler removes, lacks `note_norm`'s tensors. Those cannot leave the recomputed part.
        return second(checkpoint(lambda *each: first(*each).clone(), *inputs, use_reentrant=False))
    recomputation = tensor_parallel.CheckpointWithoutOutput()
    result = second(recomputation.checkpoint(first, *inputs))
    recomputation.discard_output_and_register_recompute(result)
    return result


def mark_nested_operations(graph: Any, *, is_inside: bool = False) -> None:
    """For a traced layer. torch 2.11 would keep what a `torch.autograd.Function` computes within a recomputed part."""
    operations = torch.ops.higher_order
    for node in graph.graph.find_nodes(op="call_function", target=operations.tag_activation_checkpoint):
        mark_nested_operations(getattr(graph, node.args[0].target), is_inside=True)
    if not is_inside:
        return
    for node in graph.graph.find_nodes(op="call_function", target=operations.autograd_function_apply):
        for operation in getattr(graph, node.args[0].target).graph.nodes:  # of its forward pass
            operation.meta["recompute"] = CheckpointPolicy.PREFER_RECOMPUTE
