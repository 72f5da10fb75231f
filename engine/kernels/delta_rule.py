"""The gated delta rule in chunks, and the causal convolution before it. The sequence is each tensor's first axis.

For each token, a head's state S decays by exp(g), is corrected towards the value by S += beta k (v - k S), and is read
as q S. Within a chunk those corrections follow from one triangular system, so only the states need a loop.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from pretrain_engine.config.sizing import DELTA_RULE_CHUNK as CHUNK
from pretrain_engine.kernels.documents import packed_bounds
from pretrain_engine.runtime.fast_kernels import Kernel, serves

L2_EPSILON = 1e-6
_NEGLIGIBLE = -40  # a logarithm of decay. Beyond it, products would be subnormal, on which a CPU is very slow


def delta_rule(
    query: Tensor,  # [sequence, batch, key heads, key size]. It and the keys are normalised here
    key: Tensor,
    value: Tensor,  # [sequence, batch, key heads, value heads of each, value size]
    log_decay: Tensor,  # [sequence, batch, key heads, value heads of each], in FP32
    beta: Tensor,
    documents: Tensor | None = None,  # [batch, sequence] on the host. The state restarts where the number changes
) -> Tensor:
    """Of the value's shape."""
    if serves(Kernel.FLA_DELTA_RULE):
        return _by_fla(query, key, value, log_decay, beta, documents)
    return _in_chunks(query, key, value, log_decay, beta, documents)


def _by_fla(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor, documents: Tensor | None
) -> Tensor:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    length, batch, _, repeats, _ = value.shape
    shared = [tensor.repeat_interleave(repeats, 2) for tensor in (query, key)]  # its earlier releases need that
    own = [tensor.flatten(2, 3) for tensor in (value, log_decay, beta.to(value.dtype))]
    inputs = [tensor.transpose(0, 1).contiguous() for tensor in (*shared, *own)]
    bounds = None
    if documents is not None:  # it takes documents end to end, as one sample
        inputs = [tensor.flatten(0, 1).unsqueeze(0) for tensor in inputs]
        bounds = packed_bounds(documents, length).long().to(value.device, non_blocking=True)
    result: Tensor = chunk_gated_delta_rule(*inputs, use_qk_l2norm_in_kernel=True, cu_seqlens=bounds)[0]
    return result.reshape(batch, length, *value.shape[2:]).transpose(0, 1)


def _chunked(tensor: Tensor) -> Tensor:
    """From [sequence, batch, key heads, value heads, size] to [chunk, batch, key heads, value heads, token, size]."""
    missing = -len(tensor) % CHUNK
    if missing:
        tensor = torch.cat([tensor, tensor.new_zeros(missing, *tensor.shape[1:])])
    return tensor.unflatten(0, (-1, CHUNK)).movedim(1, 4).to(torch.float32, memory_format=torch.contiguous_format)


def _unit(vectors: Tensor, factor: float = 1.0) -> Tensor:
    squares = torch.linalg.vector_norm(vectors, dim=-1, keepdim=True).square()
    return vectors * (factor * (squares + L2_EPSILON).rsqrt())


def _decays(log_decay: Tensor, documents: Tensor | None) -> tuple[Tensor, Tensor]:
    """What reaches each token of a chunk: from each earlier token of it, and from the state at its start."""
    so_far = log_decay.cumsum(-2)
    between = so_far - so_far.mT
    with torch.no_grad():  # a difference of two large sums would show their rounding, so that is put back
        rounding = (log_decay.double().cumsum(-2) - so_far).float()
        between.add_(rounding).sub_(rounding.mT)
    is_cut = torch.ones(CHUNK, CHUNK, dtype=torch.bool, device=so_far.device).triu(1) | (between < _NEGLIGIBLE)
    is_cut_from_start = so_far < _NEGLIGIBLE
    if documents is not None:
        numbers = _chunked(documents.to(so_far.device, non_blocking=True).T[..., None, None, None])
        is_cut |= numbers != numbers.mT
        is_cut_from_start |= numbers != numbers[..., -1:, :].roll(1, 0)  # the first chunk's state is zero anyway
    return between.masked_fill(is_cut, -torch.inf).exp(), so_far.masked_fill(is_cut_from_start, -torch.inf).exp()


def _in_chunks(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor, documents: Tensor | None
) -> Tensor:
    length = len(value)
    queries = _unit(_chunked(query.unsqueeze(3)), query.size(-1) ** -0.5)
    keys = _unit(_chunked(key.unsqueeze(3)))
    strengths = _chunked(beta.unsqueeze(-1))
    between, from_start = _decays(_chunked(log_decay.unsqueeze(-1)), documents)

    # Each correction depends on the earlier ones. `mixing` gives all of a chunk's from what it lacks at the start.
    overlaps = (keys @ keys.mT) * between * strengths
    identity = torch.eye(CHUNK, device=value.device).expand_as(overlaps)
    mixing = torch.linalg.solve_triangular(overlaps, identity, upper=False, unitriangular=True) * strengths.mT
    wanted = mixing @ _chunked(value)
    recalling = (mixing * from_start.mT) @ keys
    writing = keys * between[..., -1, :, None]

    state = wanted.new_zeros(*wanted.shape[1:4], key.size(-1), value.size(-1))
    states = []
    corrections = []
    # `unbind`, since indexing would make a gradient of the whole length for each chunk.
    for parts in zip(*(each.unbind() for each in (wanted, recalling, writing, from_start[..., -1:, :])), strict=True):
        wanted_now, recalling_now, writing_now, surviving = parts
        states.append(state)
        corrections.append(wanted_now - recalling_now @ state)
        state = torch.addcmul(writing_now.mT @ corrections[-1], state, surviving)

    within = ((queries @ keys.mT) * between) @ torch.stack(corrections)
    result = torch.addcmul(within, queries @ torch.stack(states), from_start)
    return result.movedim(4, 1).flatten(0, 1)[:length]


class _CausalConvolution(torch.autograd.Function):
    """As shifted multiply-adds, which need no transposed copy, and can leave out another document's tokens."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, taps: Tensor, same_document: list[Tensor] | None) -> Tensor:
        ctx.save_for_backward(x, taps)
        ctx.same_document = same_document
        wide = taps.float()
        result = x * wide[0]
        for back in range(1, min(len(taps), len(x))):
            earlier = x[:-back] if same_document is None else x[:-back] * same_document[back - 1]
            result[back:].addcmul_(earlier, wide[back])
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, taps = ctx.saved_tensors
        wide = taps.float()
        grad_x = grad * wide[0]
        grad_taps = torch.zeros_like(wide)
        grad_taps[0] = (grad * x).sum((0, 1))
        for back in range(1, min(len(taps), len(x))):
            later = grad[back:] if ctx.same_document is None else grad[back:] * ctx.same_document[back - 1]
            grad_x[:-back].addcmul_(later, wide[back])
            grad_taps[back] = (later * x[:-back]).sum((0, 1))
        return grad_x.to(x.dtype), grad_taps.to(taps.dtype), None


def convolved(x: Tensor, weight: Tensor, documents: Tensor | None = None) -> Tensor:
    """SiLU of each channel's causal convolution.

    `x` is [sequence, batch, heads, channels], and `weight` [heads, channels, taps], whose last tap is the token's own.
    """
    taps = weight.flip(-1).movedim(-1, 0).contiguous()
    same_document = None
    if documents is not None:
        numbers = documents.to(x.device, non_blocking=True).T[..., None, None]
        same_document = [numbers[back:] == numbers[:-back] for back in range(1, len(taps))]
    return F.silu(_CausalConvolution.apply(x, taps, same_document)).to(x.dtype)
