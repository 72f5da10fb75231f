"""Causal attention over a run of queries, within documents, on fused kernels.

All tensors are [batch, heads, sequence, head size]. Memory grows in proportion to the length: no score matrix is
made, and a mask has the rows of one block of queries.
"""

from itertools import pairwise
from typing import Any

import torch

from pretrain_engine.config.sizing import query_block
from pretrain_engine.kernels import gemm, sdpa
from pretrain_engine.kernels import sinks as with_sinks
from pretrain_engine.kernels.attention_bias import AttentionBias, block_bias
from pretrain_engine.kernels.native import calls


def document_bounds(document_ids: torch.Tensor) -> list[int]:
    """Where one sample's documents start, and where the last one ends."""
    return [0, *(torch.diff(document_ids).nonzero().flatten() + 1).tolist(), len(document_ids)]


class _Span(torch.autograd.Function):
    """Returns some positions of a tensor, and the tensor to take the next span from.

    A plain slice's gradient is as long as the whole sequence. Along this chain, all spans add theirs to one tensor.
    """

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, start: int, stop: int) -> tuple[torch.Tensor, torch.Tensor]:
        ctx.set_materialize_grads(False)
        ctx.span = slice(start, stop)
        ctx.shape = tensor.shape
        return tensor[:, :, start:stop], tensor

    @staticmethod
    def backward(ctx: Any, grad_span: torch.Tensor, grad: torch.Tensor | None) -> tuple[torch.Tensor, None, None]:
        if grad is None:
            grad = grad_span.new_zeros(ctx.shape)
        grad[:, :, ctx.span] += grad_span
        return grad, None, None


def _in_blocks(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    position_bias: AttentionBias,
    longest: int,
    **options: Any,
) -> torch.Tensor:
    """Each block of queries takes only the keys that it can see."""
    strip = position_bias.strip(query, longest)
    stop = key.size(2) - query.size(2)
    contexts = []
    for block in query.split(query_block(is_cpu=query.is_cpu), 2):
        if position_bias.window_left is None:
            start = 0
        else:
            start = max(0, stop - position_bias.window_left)
        stop += block.size(2)
        keys, key = _Span.apply(key, start, stop)
        values, value = _Span.apply(value, start, stop)
        contexts.append(sdpa.attend(block, keys, values, block_bias(strip, block.size(2), stop - start), **options))
    return torch.cat(contexts, 2)


def _last_queries(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    position_bias: AttentionBias,
    longest: int,
    sinks: torch.Tensor | None = None,
    **options: Any,
) -> torch.Tensor:
    """The queries stand at the keys' last positions."""
    if sinks is not None:
        return with_sinks.attend(query, key, value, sinks, position_bias, options.get("scale"))
    queries = query.size(2)
    keys = key.size(2)
    dropout = options.get("dropout_p", 0.0)
    is_native = gemm.method_of(gemm.ATTENTION) == gemm.NATIVE and calls.can_attend(query, key, value)
    if is_native and not dropout and position_bias.slopes is None:
        return calls.causal_attention(query, key, value, options.get("scale"), position_bias.window_left)
    if not position_bias.matter(keys) and queries == keys:
        return sdpa.attend(query, key, value, is_causal=True, **options)
    if position_bias.slopes is None and sdpa.has_flash(query, key, value, dropout):
        return sdpa.flash(query, key, value, position_bias.window_left, **options)
    if position_bias.slopes is None and position_bias.window_left is not None and queries == keys:
        # Until the window is full it hides nothing, and a kernel without a mask is faster.
        sizes = [position_bias.window_left + 1, queries - position_bias.window_left - 1]
        early, late = query.split(sizes, 2)
        first = _last_queries(early, key[:, :, : sizes[0]], value[:, :, : sizes[0]], position_bias, longest, **options)
        return torch.cat([first, _in_blocks(late, key, value, position_bias, longest, **options)], 2)
    return _in_blocks(query, key, value, position_bias, longest, **options)


def causal_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    start: int = 0,
    documents: list[list[int]] | None = None,
    position_bias: AttentionBias | None = None,
    **options: Any,
) -> torch.Tensor:
    """The queries stand at positions from `start`, and the keys from 0.

    `documents` has each sample's `document_bounds`. A query then sees only its own document.
    """
    stop = start + query.size(2)
    options |= {"position_bias": position_bias or AttentionBias(), "longest": key.size(2)}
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
