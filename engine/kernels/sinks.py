"""Attention with sinks: each head's softmax has one further logit, whose share goes to no value.

A sink only enlarges the softmax's denominator. So a plain kernel's result is scaled down afterwards, and its plain
backward pass is right if it is given that result and that denominator. No score matrix is kept.
All tensors are [batch, heads, sequence, head size], and the queries stand at the keys' last positions.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from pretrain_engine.config.sizing import query_block
from pretrain_engine.kernels import gemm, sdpa
from pretrain_engine.kernels.attention_bias import AttentionBias
from pretrain_engine.kernels.native import calls


class _Blocks:
    """On any device and with any bias, by plain products. It holds the scores of one block of queries at a time."""

    def __init__(self, position_bias: AttentionBias, scale: float) -> None:
        self.position_bias = position_bias
        self.scale = scale

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """The result, and the logarithm of each softmax's denominator."""
        out = torch.empty_like(query)
        log_sums = query.new_empty(query.shape[:3], dtype=torch.float32)
        for rows, seen, scores in self._scores(query, key):
            log_sums[:, :, rows] = scores.logsumexp(-1)
            out[:, :, rows] = _by_key_head(scores.softmax(-1), value[:, :, seen].float())
        return out, log_sums

    def backward(self, grad: Tensor, query: Tensor, key: Tensor, value: Tensor, out: Tensor, log_sums: Tensor) -> Any:
        grad_query = torch.empty_like(query)
        grad_key = torch.zeros_like(key, dtype=torch.float32)
        grad_value = torch.zeros_like(value, dtype=torch.float32)
        for rows, seen, scores in self._scores(query, key):
            odds = scores.sub_(log_sums[:, :, rows, None]).exp_()
            grad_out = grad[:, :, rows].float()
            grad_odds = _by_key_head(grad_out, value[:, :, seen].float().mT)
            grad_scores = grad_odds.sub_((grad_out * out[:, :, rows]).sum(-1, keepdim=True)).mul_(odds).mul_(self.scale)
            grad_query[:, :, rows] = _by_key_head(grad_scores, key[:, :, seen].float())
            grad_key[:, :, seen] += _joined(grad_scores, key).mT @ _joined(query[:, :, rows].float(), key)
            grad_value[:, :, seen] += _joined(odds, key).mT @ _joined(grad_out, key)
        return grad_query, grad_key.to(key.dtype), grad_value.to(value.dtype)

    def _scores(self, query: Tensor, key: Tensor) -> Iterator[tuple[slice, slice, Tensor]]:
        """Of each block: its queries, the keys that it sees, and its scores in FP32."""
        window_left = self.position_bias.window_left
        block = query_block(is_cpu=query.is_cpu)
        for first in range(0, query.size(2), block):
            queries = query[:, :, first : first + block].float()
            count = queries.size(2)
            position = key.size(2) - query.size(2) + first
            start = 0 if window_left is None else max(0, position - window_left)
            seen = slice(start, position + count)
            scores = _by_key_head(queries, key[:, :, seen].float().mT).mul_(self.scale)
            scores += self.position_bias.bias(scores, count, seen.stop - start, position - start)
            yield slice(first, first + count), seen, scores


def _joined(of_queries: Tensor, key: Tensor) -> Tensor:
    """The query heads that share a key head, as one with more rows."""
    return of_queries.reshape(len(key), key.size(1), -1, of_queries.size(3))


def _by_key_head(of_queries: Tensor, of_keys: Tensor) -> Tensor:
    return (_joined(of_queries, of_keys) @ of_keys).view(*of_queries.shape[:3], -1)


class _Native(_Blocks):
    def _options(self, key: Tensor) -> tuple[float, int]:
        window_left = self.position_bias.window_left
        return self.scale, key.size(2) if window_left is None else window_left

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        out, totals = calls.attention_forward(query, key, value, *self._options(key))
        return out, totals.view(query.shape[:3]) * math.log(2)

    def backward(self, grad: Tensor, query: Tensor, key: Tensor, value: Tensor, out: Tensor, log_sums: Tensor) -> Any:
        totals = log_sums.flatten() / math.log(2)
        return calls.attention_backward(grad, (out, totals, query, key, value), *self._options(key))


class _Flash(_Blocks):
    """torch's FlashAttention, which takes [batch, sequence, heads, head size]."""

    def _options(self) -> dict[str, Any]:
        return {"scale": self.scale} | sdpa.flash_window(self.position_bias.window_left)

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        inputs = [tensor.transpose(1, 2) for tensor in (query, key, value)]
        self._sizes = (None, None, query.size(2), key.size(2), 0.0, True)  # not packed, no dropout, and causal
        out, log_sums, *self._random_state, _ = torch.ops.aten._flash_attention_forward(
            *inputs, *self._sizes, False, **self._options()
        )
        return out.transpose(1, 2), log_sums

    def backward(self, grad: Tensor, query: Tensor, key: Tensor, value: Tensor, out: Tensor, log_sums: Tensor) -> Any:
        tensors = [tensor.transpose(1, 2) for tensor in (grad, query, key, value, out)]
        grads = torch.ops.aten._flash_attention_backward(
            *tensors, log_sums.contiguous(), *self._sizes, *self._random_state, **self._options()
        )
        return [each.transpose(1, 2) for each in grads]


class _WithSinks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor, kernel: _Blocks) -> Tensor:
        out, of_keys = kernel.forward(query, key, value)
        log_sums = torch.logaddexp(of_keys, sinks.float().unsqueeze(1))
        out.mul_((of_keys - log_sums).exp().unsqueeze(-1))
        ctx.save_for_backward(query, key, value, out, log_sums, sinks)
        ctx.kernel = kernel
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *saved, sinks = ctx.saved_tensors
        out, log_sums = saved[3:]
        sinks_shares = (sinks.float().unsqueeze(1) - log_sums).exp()
        grad_sinks = -(sinks_shares * (grad * out).sum(-1, dtype=torch.float32)).sum((0, 2))
        return *ctx.kernel.backward(grad, *saved), grad_sinks.to(sinks.dtype), None


def attend(
    query: Tensor, key: Tensor, value: Tensor, sinks: Tensor, position_bias: AttentionBias, scale: float | None
) -> Tensor:
    """Causal. `sinks` has a logit for each query head."""
    kind = _Blocks
    if position_bias.slopes is None and sdpa.has_flash(query, key, value):
        kind = _Flash
    is_native = gemm.method_of(gemm.ATTENTION) == gemm.NATIVE and calls.can_attend(query, key, value)
    if position_bias.slopes is None and is_native:
        kind = _Native
        query = calls.by_rows(query)
        key = key.contiguous()
        value = value.contiguous()
    kernel = kind(position_bias, float(scale or query.size(3) ** -0.5))
    result: Tensor = _WithSinks.apply(query, key, value, sinks, kernel)
    return result
