"""Spares a CPU passes over memory that Megatron makes for nothing. None changes a result beyond rounding."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.distributed import param_and_grad_buffer
from megatron.core.models.common.embeddings import rope_utils
from megatron.core.optimizer import clip_grads
from megatron.core.tensor_parallel import layers

from pretrain_engine.runtime.patches.cpu import Changes, adapted

type Rope = Callable[[torch.Tensor, torch.Tensor, float], torch.Tensor]


def cpu_shortcuts(rope: Rope) -> AbstractContextManager[None]:
    return adapted([lone_replica, clipping_in_place, sparse_embedding_gradient, partial(plain_rope, rope)])


def other_rope(rope: Rope) -> AbstractContextManager[None]:
    """The one of these that serves a GPU too."""
    return adapted([partial(plain_rope, rope)])


def lone_replica() -> Changes:
    """With one replica, a bucket is reduced and gathered onto itself, which gloo does by way of copies."""

    def shortened(collective: Callable[..., Any]) -> Callable[..., Any]:
        def call(output: torch.Tensor, source: torch.Tensor, **options: Any) -> Any:
            if options["group"].size() == 1 and output.data_ptr() == source.data_ptr():
                output, source = output[:1], source[:1]  # the caller still needs something to wait for
            return collective(output, source, **options)

        return call

    for name in ("dist_all_gather_func", "dist_reduce_scatter_func"):
        yield param_and_grad_buffer, name, shortened(getattr(param_and_grad_buffer, name))


def clipping_in_place() -> Changes:
    """Without TE, Megatron scales each gradient into a new tensor and copies it back."""

    def scale(_chunk_size: int, _flag: Any, pairs: list[list[torch.Tensor]], factor: float) -> None:
        for source, target in zip(*pairs, strict=True):
            torch.mul(source, factor, out=target)

    yield clip_grads, "multi_tensor_scale_impl", scale


def sparse_embedding_gradient() -> Changes:
    """DDP then adds a micro-batch's rows to its buffer, and not a whole table that is mostly zeros."""
    yield layers, "F", SimpleNamespace(**vars(F) | {"embedding": partial(F.embedding, sparse=True)})


def plain_rope(rope: Rope) -> Changes:
    """Megatron has no extension point for RoPE."""
    general = rope_utils._apply_rotary_pos_emb_bshd

    def apply(t: torch.Tensor, freqs: torch.Tensor, mscale: float = 1.0, **variants: Any) -> Any:
        if any(variants.values()) or freqs.requires_grad or (freqs.dim(), freqs.size(-1)) != (t.dim(), t.size(-1)):
            return general(t, freqs, mscale=mscale, **variants)
        return rope(t, freqs, mscale)

    yield rope_utils, "_apply_rotary_pos_emb_bshd", apply
