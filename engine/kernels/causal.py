"""Causal attention over a run of queries, within documents, on fused kernels.

All tensors are [batch, heads, sequence, head size]. No score matrix is made, and no dense mask but on a GPU
for ALiBi or a window.
"""

from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention.bias import causal_lower_right

from pretrain_engine.kernels import gemm
from pretrain_engine.kernels.distances import Distances
from pretrain_engine.kernels.native import calls


def document_bounds(document_ids: torch.Tensor) -> list[int]:
    """Where one sample's documents start, and where the last one ends."""
    return [0, *(torch.diff(document_ids).nonzero().flatten() + 1).tolist(), len(document_ids)]


def attend(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: Any = None, **options: Any
) -> torch.Tensor:
    """`scaled_dot_product_attention`, with shared key heads in a form that its fused kernels take."""
    repeats = query.size(1) // key.size(1)
    shares_heads = query.device.type == "cpu" or (mask is None and _has_flash(query))
    if repeats > 1 and not shares_heads:
        key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
    return F.scaled_dot_product_attention(query, key, value, mask, enable_gqa=shares_heads, **options)


def _has_flash(query: torch.Tensor) -> bool:
    return (
        query.is_cuda
        and query.dtype != torch.float32
        and torch.backends.cuda.flash_sdp_enabled()
        and torch.cuda.get_device_capability(query.device) >= (8, 0)
    )


def _last_queries(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, distances: Distances, longest: int, **options: Any
) -> torch.Tensor:
    """The queries stand at the keys' last positions."""
    queries, keys = query.size(2), key.size(2)
    is_plain = not (distances.matter(keys) or options.get("dropout_p"))
    if is_plain and gemm.method_of(gemm.ATTENTION) == gemm.NATIVE and calls.can_attend(query, key, value):
        return calls.causal_attention(query, key, value, options.get("scale"))
    if queries == keys and not distances.matter(keys):
        return attend(query, key, value, is_causal=True, **options)
    if not query.is_cuda:
        return attend(query.flip(2), key, value, distances.for_reversed_queries(query, keys), **options).flip(2)
    if distances.matter(keys):
        return attend(query, key, value, distances.dense(query, keys, longest), **options)
    bias = causal_lower_right(1, 1)  # its constructor reserves host memory for a mask of that size
    bias.seq_len_q, bias.seq_len_kv = queries, keys
    return attend(query, key, value, bias, **options)


def causal_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    start: int = 0,
    documents: list[list[int]] | None = None,
    distances: Distances | None = None,
    **options: Any,
) -> torch.Tensor:
    """The queries stand at positions from `start`, and the keys from 0.

    `documents` has each sample's `document_bounds`. A query then sees only its own document.
    """
    stop = start + query.size(2)
    options |= {"distances": distances or Distances(), "longest": key.size(2)}
    if documents is None:
        return _last_queries(query, key[:, :, :stop], value[:, :, :stop], **options)
    samples = []
    for bounds, q, k, v in zip(documents, query.split(1), key.split(1), value.split(1), strict=True):
        spans = [(first, min(end, stop)) for first, end in pairwise(bounds) if first < stop and end > start]
        # One split, not a slice a document: each slice's gradient would be as long as the sequence.
        key_sizes = [spans[0][0], *(end - first for first, end in spans), k.size(2) - stop]
        pieces = zip(
            q.split([end - max(first, start) for first, end in spans], 2),
            k.split(key_sizes, 2)[1:-1],
            v.split(key_sizes, 2)[1:-1],
            strict=True,
        )
        samples.append(torch.cat([_last_queries(*piece, **options) for piece in pieces], 2))
    return torch.cat(samples)
