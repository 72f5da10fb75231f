"""Gives a `GPTModel` a default `output_processor`.

Megatron takes that hook only as an argument of each call, which users' forward steps do not pass.
"""

from collections.abc import Callable
from typing import Any


def use_when_labelled(model: Any, processor: Callable[..., Any]) -> None:
    """Calls with labels go to the processor, unless the caller brings one of their own."""
    postprocess = model._postprocess

    def with_processor(*args: Any, **kwargs: Any) -> Any:
        if kwargs.get("labels") is not None and kwargs.get("output_processor") is None:
            kwargs["output_processor"] = processor
        return postprocess(*args, **kwargs)

    model._postprocess = with_processor
