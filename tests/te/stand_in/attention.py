"""cuDNN's fused attention and flash-attn's, both from one whole score matrix.

As in those kernels, the backward pass works from the output and the log-sum-exp that it is given. Ring attention
relies on that: it passes those of the whole sequence along with a part of the keys.
"""

from dataclasses import dataclass

import torch

from tests.te.stand_in.enums import ENUMS

_BACKENDS = ENUMS["NVTE_Fused_Attn_Backend"]
_TO_HEADS_FIRST = {"SBHD": (1, 2, 0, 3), "BSHD": (0, 2, 1, 3), "THD": (0, 2, 1, 3)}


@dataclass
class Problem:
    layout: str
    scale: float
    is_causal: bool
    window: tuple[int, int]
    bounds: torch.Tensor | None = None  # of packed sequences
    from_the_end: bool = True  # the last query lines up with the last key
    dropout: float = 0.0
    seed: torch.Tensor | None = None
    sinks: torch.Tensor | None = None  # a further logit for each head

    def heads_first(self, tensor):
        tensor = tensor.unsqueeze(0) if self.layout == "THD" else tensor
        return tensor.float().permute(_TO_HEADS_FIRST[self.layout])

    def like(self, tensor, given):
        order = _TO_HEADS_FIRST[self.layout]
        tensor = tensor.permute([order.index(axis) for axis in range(4)]).to(given.dtype).contiguous()
        return tensor.squeeze(0).clone() if self.layout == "THD" else tensor

    def operands(self, query, key, value):
        q, k, v = map(self.heads_first, (query, key, value))
        k, v = (each.repeat_interleave(q.size(1) // each.size(1), 1) for each in (k, v))
        keys = torch.arange(k.size(2))
        queries = torch.arange(q.size(2)) + (k.size(2) - q.size(2) if self.from_the_end else 0)
        back = queries.unsqueeze(1) - keys
        before, after = self.window
        hidden = torch.zeros_like(back, dtype=torch.bool)
        if before >= 0:
            hidden |= back > before
        if self.is_causal or after >= 0:
            hidden |= -back > (0 if self.is_causal else after)
        if self.layout == "THD":
            sequences = torch.bucketize(keys, self.bounds, right=True)
            hidden |= sequences.unsqueeze(1) != sequences
        scores = (q @ k.mT * self.scale).masked_fill(hidden, -torch.inf)
        kept = 1
        if self.dropout:
            draws = torch.rand(scores.shape, generator=torch.Generator().manual_seed(int(self.seed)))
            kept = (draws >= self.dropout) / (1 - self.dropout)
        return q, k, v, scores, kept

    def forward(self, query, key, value):
        self.seed = torch.randint(2**31, (1,)) if self.dropout else torch.zeros(1, dtype=torch.long)
        _, _, v, scores, kept = self.operands(query, key, value)
        totals = scores.logsumexp(-1, keepdim=True)
        if self.sinks is not None:
            totals = torch.logaddexp(totals, self.sinks.view(1, -1, 1, 1))
        return self.like((scores - totals).exp() * kept @ v, query), totals

    def backward(self, query, key, value, out, grad_out, totals):
        q, k, v, scores, kept = self.operands(query, key, value)
        totals = totals.reshape(*q.shape[:3], 1)
        probs = (scores - totals).exp()
        grad = self.heads_first(grad_out.reshape(out.shape))
        along = (grad * self.heads_first(out)).sum(-1, keepdim=True)
        grad_scores = probs * (grad @ v.mT * kept - along) * self.scale
        key_heads = self.heads_first(key).size(1)
        grad_k = (grad_scores.mT @ q).unflatten(1, (key_heads, -1)).sum(2)
        grad_v = ((probs * kept).mT @ grad).unflatten(1, (key_heads, -1)).sum(2)
        grad_sinks = None
        if self.sinks is not None:
            grad_sinks = -((self.sinks.view(1, -1, 1, 1) - totals).exp() * along).sum((0, 2), keepdim=True)
        return self.like(grad_scores @ k, query), self.like(grad_k, key), self.like(grad_v, value), grad_sinks


def get_fused_attn_backend(is_training, q_type, kv_type, layout, bias, mask, softmax, dropout, *sizes):
    head_size = sizes[4]
    fits = q_type.name in ("kFloat16", "kBFloat16") and head_size % 8 == 0 and bias.name == "NVTE_NO_BIAS"
    return _BACKENDS.NVTE_F16_arbitrary_seqlen if fits else _BACKENDS.NVTE_No_Backend


def _cudnn_problem(out_format, scale, mask, window, from_the_end, bounds, dropout):
    layout = out_format.name.removeprefix("NVTE_")
    assert layout == "THD" or "PADDING" not in mask.name
    return Problem(layout, scale, "CAUSAL" in mask.name, window, bounds, from_the_end, dropout)


def fused_attn_fwd(
    longest_query, longest_key, is_training, scale, dropout, zeroes, layout, out_format, scale_format, bias_type,
    mask, softmax, window, from_the_end, bounds, key_bounds, query, key, value, dtype, padded_bounds,
    padded_key_bounds, key_pages, value_pages, s_quantizer, o_quantizer, bias, sinks, *unused,
):  # fmt: skip
    problem = _cudnn_problem(out_format, scale, mask, window, from_the_end, bounds, dropout * is_training)
    if problem.layout == "THD":
        assert bounds.dtype == torch.int32 and bounds.diff().max() <= longest_query
    problem.sinks = sinks
    out, totals = problem.forward(query, key, value)
    return [out, totals, problem.seed, *([] if sinks is None else [sinks])]


def fused_attn_bwd(
    longest_query, longest_key, scale, dropout, zeroes, layout, out_format, grad_format, grads_layout, scale_format,
    grad_scale_format, bias_type, mask, softmax, window, from_the_end, deterministic, bounds, key_bounds,
    query, key, value, out, grad_out, dtype, kept, *unused,
):  # fmt: skip
    problem = _cudnn_problem(out_format, scale, mask, window, from_the_end, bounds, dropout)
    totals, problem.seed, *sinks = kept
    problem.sinks = sinks[0] if sinks else None
    *grads, grad_sinks = problem.backward(query, key, value, out, grad_out, totals)
    return [*grads, None, grad_sinks]


class _FlashAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx, problem, query, key, value):
        assert query.dtype in (torch.float16, torch.bfloat16)
        out, totals = problem.forward(query, key, value)
        ctx.problem = problem
        ctx.save_for_backward(query, key, value, out, totals)
        return out

    @staticmethod
    def backward(ctx, grad_out):
        *operands, totals = ctx.saved_tensors
        return None, *ctx.problem.backward(*operands, grad_out, totals)[:3]


def flash_attn_func(q, k, v, dropout_p, *, softmax_scale, causal, window_size, **unused):
    return _FlashAttention.apply(Problem("BSHD", softmax_scale, causal, window_size, dropout=dropout_p), q, k, v)


def flash_attn_varlen_func(
    q, k, v, bounds, key_bounds, longest_query, longest_key, dropout_p, *, softmax_scale, causal, window_size, **unused
):
    return _FlashAttention.apply(Problem("THD", softmax_scale, causal, window_size, bounds, dropout=dropout_p), q, k, v)


def _ring_problem(*, dropout_p, softmax_scale, causal, window_size_left, window_size_right, rng_state=None, **unused):
    window = (window_size_left, window_size_right)
    return Problem("BSHD", softmax_scale, causal, window, dropout=dropout_p, seed=rng_state)


def _flash_attn_forward(q, k, v, **options):
    problem = _ring_problem(**options)
    out, totals = problem.forward(q, k, v)
    return out, totals.squeeze(-1), None, problem.seed


def _flash_attn_backward(grad_out, q, k, v, out, totals, *targets, **options):
    grads = _ring_problem(**options).backward(q, k, v, out, grad_out, totals)
    for target, grad in zip(targets, grads[:3], strict=True):
        target.copy_(grad)


def _packed_ring(*args, **kwargs):
    raise NotImplementedError("The stand-in has no ring attention over packed sequences.")


KERNELS = {
    "get_fused_attn_backend": get_fused_attn_backend,
    "fused_attn_fwd": fused_attn_fwd,
    "fused_attn_bwd": fused_attn_bwd,
}
FLASH_ATTN = {
    "flash_attn_func": flash_attn_func,
    "flash_attn_varlen_func": flash_attn_varlen_func,
    "_flash_attn_forward": _flash_attn_forward,
    "_flash_attn_backward": _flash_attn_backward,
    **dict.fromkeys(("_flash_attn_varlen_forward", "_flash_attn_varlen_backward", "varlen_bwd"), _packed_ring),
}
