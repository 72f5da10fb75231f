"""Puts our modules behind Megatron's own layer specs.

Megatron's spec functions choose their backend by name, with no way to pass another. Replacing the
class behind the name gives our kernels to every provider that calls those functions, as written.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from megatron.core.models import backends
from megatron.core.transformer import transformer_block


@contextmanager
def local_backend(backend: Callable[..., Any], norm: type) -> Iterator[None]:
    with (
        patch.object(backends, "LocalSpecProvider", backend),
        # The block's final norm follows whether TE imports, not the backend.
        patch.object(transformer_block, "LayerNormImpl", norm),
    ):
        yield


@contextmanager
def te_attention(attention: Callable[..., Any]) -> Iterator[None]:
    from megatron.core.extensions.transformer_engine_spec_provider import TESpecProvider

    with patch.object(TESpecProvider, "core_attention", lambda _self: attention):
        yield
