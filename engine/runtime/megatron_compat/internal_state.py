"""Resets state that Megatron keeps inside its objects and classes, and offers no call for."""

from types import MethodType
from typing import Any

from megatron.core.transformer.cuda_graphs import CudaGraphManager


def forget_the_capture_stream() -> None:
    """It is kept for the process, where the next run would use it."""
    CudaGraphManager.global_capture_stream = None


def replay_in_training_only(model: Any) -> None:
    """A layer would replay its graph in a validation too, with the dropout and the router's counts of training."""
    for module in model.modules():
        if hasattr(module, "cudagraph_manager"):
            module._should_call_local_cudagraph = MethodType(_should_replay, module)


def _should_replay(module: Any, *args: Any, **kwargs: Any) -> bool:
    return bool(module.training and type(module)._should_call_local_cudagraph(module, *args, **kwargs))


def drop_routing_weights(model: Any) -> None:
    """A token dispatcher keeps the last step's, and through their graph the whole model."""
    for module in model.modules():
        dispatcher: Any = getattr(module, "token_dispatcher", None)
        if hasattr(dispatcher, "local_probs"):
            dispatcher.local_probs = None
