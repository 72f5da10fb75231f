"""Resets state that Megatron keeps inside its objects and classes, and offers no call for."""

from typing import Any

from megatron.core.transformer.cuda_graphs import CudaGraphManager


def expect_a_weight_gather(chunk: Any) -> None:
    """Has DDP gather the weights in the next forward pass, also if they are whole."""
    for buckets in chunk.bucket_groups + chunk.expert_parallel_bucket_groups:
        buckets.param_gather_dispatched = False


def forget_the_capture_stream() -> None:
    """It is kept for the process, where the next run would use it."""
    CudaGraphManager.global_capture_stream = None


def drop_routing_weights(model: Any) -> None:
    """A token dispatcher keeps the last step's, and through their graph the whole model."""
    for module in model.modules():
        dispatcher: Any = getattr(module, "token_dispatcher", None)
        if hasattr(dispatcher, "local_probs"):
            dispatcher.local_probs = None
