"""Takes down what Transformer Engine and Megatron keep for the whole process, so that a second run starts afresh."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from megatron.core.tensor_parallel import random as megatron_random

_ATTENTION = "transformer_engine.pytorch.attention.dot_product_attention.dot_product_attention"


def forget_attention_backend() -> None:
    """TE reads its variables again only when the attention's shapes change."""
    module = sys.modules.get(_ATTENTION)
    if module:
        module._attention_backends["attention_params"] = None


@contextmanager
def left_as_found(*, has_user_buffers: bool) -> Iterator[None]:
    # Megatron sets the attention backend in the environment, and refuses to find another one there.
    before = set(os.environ)
    forget_attention_backend()
    try:
        yield
    finally:
        for name in os.environ.keys() - before:
            if name.startswith("NVTE_"):
                del os.environ[name]
        # Megatron would keep this run's kind of tracker, and CUDA graphs need another.
        megatron_random._CUDA_RNG_STATE_TRACKER_INITIALIZED = False
        te = sys.modules.get("transformer_engine.pytorch")
        if te:
            te.quantization.FP8GlobalStateManager.reset()
            if has_user_buffers:
                te.destroy_ub()
