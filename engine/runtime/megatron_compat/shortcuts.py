"""Spares passes over memory, and waits, that Megatron makes without TE. None changes a result beyond rounding."""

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

from pretrain_engine.runtime.megatron_compat.cpu import Changes, adapted

type Rope = Callable[[torch.Tensor, torch.Tensor, float], torch.Tensor]

_SUM = torch.distributed.ReduceOp.SUM
_PIECE = 2**20


def shortcuts(rope: Rope, embedding: Callable[..., torch.Tensor], *, on_gpu: bool) -> AbstractContextManager[None]:
    common: list[Callable[[], Changes]] = [
        clipping_in_place,
        partial(other_embedding, embedding),
        partial(plain_rope, rope),
    ]
    return adapted([*common, norms_at_once if on_gpu else buckets_in_place])


def buckets_in_place() -> Changes:
    """gloo reduces and gathers a bucket by way of whole copies, also with one replica, and sends twice what it must.

    These exchanges block, since a CPU has no idle core to hide them on.
    """

    def in_place(collective: Callable[..., Any], exchange: Callable[..., None]) -> Callable[..., Any]:
        def call(output: torch.Tensor, source: torch.Tensor, **options: Any) -> Any:
            group = options["group"]
            (own, bucket) = sorted((output, source), key=len)
            shards = bucket.view(group.size(), -1)
            if own.data_ptr() != shards[group.rank()].data_ptr() or options.get("op", _SUM) != _SUM:
                return collective(output, source, **options)
            for distance in range(1, group.size()):
                exchange(
                    shards, group, (group.rank() + distance) % group.size(), (group.rank() - distance) % group.size()
                )
            # The caller still needs something to wait for.
            return collective(*(bucket.new_zeros(len(each) // len(own)) for each in (output, source)), **options)

        return call

    for name, exchange in (("dist_all_gather_func", _gather), ("dist_reduce_scatter_func", _reduce)):
        yield param_and_grad_buffer, name, in_place(getattr(param_and_grad_buffer, name), exchange)


def _swap(sent: torch.Tensor, received: torch.Tensor, group: Any, to: int, source: int) -> None:
    for work in (group.recv([received], source, 0), group.send([sent], to, 0)):
        work.wait()


def _gather(shards: torch.Tensor, group: Any, to: int, source: int) -> None:
    _swap(shards[group.rank()], shards[source], group, to, source)


def _reduce(shards: torch.Tensor, group: Any, to: int, source: int) -> None:
    for theirs, ours in zip(shards[to].split(_PIECE), shards[group.rank()].split(_PIECE), strict=True):
        received = torch.empty_like(ours)
        _swap(theirs, received, group, to, source)
        ours += received


def clipping_in_place() -> Changes:
    """Without TE, Megatron scales each gradient into a new tensor and copies it back."""

    def scale(_chunk_size: int, _flag: Any, pairs: list[list[torch.Tensor]], factor: float) -> None:
        for source, target in zip(*pairs, strict=True):
            torch.mul(source, factor, out=target)

    yield clip_grads, "multi_tensor_scale_impl", scale


def norms_at_once() -> Changes:
    """Without TE, Megatron waits for the GPU once for each gradient's norm."""

    def norm(_chunk_size: int, _flag: Any, lists: list[list[torch.Tensor]], *_: Any) -> tuple[torch.Tensor, None]:
        return torch.nn.utils.get_total_norm(lists[0]).reshape(1), None

    yield clip_grads, "l2_norm_impl", norm


def other_embedding(embedding: Callable[..., torch.Tensor]) -> Changes:
    """Megatron adds the table's gradient in place only with Apex's kernels."""
    yield layers, "F", SimpleNamespace(**vars(F) | {"embedding": embedding})


def plain_rope(rope: Rope) -> Changes:
    """Megatron has no extension point for RoPE."""
    general = rope_utils._apply_rotary_pos_emb_bshd

    def apply(t: torch.Tensor, freqs: torch.Tensor, mscale: float = 1.0, **variants: Any) -> Any:
        if any(variants.values()) or freqs.requires_grad or (freqs.dim(), freqs.size(-1)) != (t.dim(), t.size(-1)):
            return general(t, freqs, mscale=mscale, **variants)
        return rope(t, freqs, mscale)

    yield rope_utils, "_apply_rotary_pos_emb_bshd", apply
