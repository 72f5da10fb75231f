"""Gives a `GPTModel` a default `output_processor`.

Megatron takes that hook only as an argument of each call, which users' forward steps do not pass.
"""

from collections.abc import Callable
from typing import Any

from megatron.core import tensor_parallel
from megatron.core.models.gpt import GPTModel


def use_when_labelled(model: Any, processor: Callable[..., Any]) -> None:
    """Calls with labels go to the processor, unless the caller brings one of their own."""
    postprocess = model._postprocess

    def with_processor(*args: Any, **kwargs: Any) -> Any:
        if kwargs.get("labels") is not None and kwargs.get("output_processor") is None:
            kwargs["output_processor"] = processor
        return postprocess(*args, **kwargs)

    model._postprocess = with_processor


def has_a_stock_head(gpt: Any) -> bool:
    """Whether the user has left the output layer and the loss as Megatron has them."""
    layer = gpt.output_layer
    overridden = any(
        getattr(getattr(gpt, name), "__func__", None) is not getattr(GPTModel, name)
        for name in ("compute_language_model_loss", "_scale_logits")
    )
    is_plain = type(layer) is tensor_parallel.ColumnParallelLinear and layer.bias is None
    return is_plain and not overridden and not layer._forward_hooks


def become(layer: Any, subclass: type) -> None:
    """In place, since DDP, the tied embedding and a user's code may all refer to this very module."""
    layer.__class__ = subclass
