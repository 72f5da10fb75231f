"""The output layer and the cross-entropy as one function, which holds only a chunk of the logits."""

from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist

from pretrain_engine.config.sizing import chunk_size, keeps_logit_grads
from pretrain_engine.kernels import compiled, gemm, host_buffers
from pretrain_engine.kernels.accumulation import buffer_of, nothing_more
from pretrain_engine.kernels.capturing import is_capturing
from pretrain_engine.kernels.gemm import product_into, widened
from pretrain_engine.kernels.native import calls
from pretrain_engine.runtime.fast_kernels import Kernel, serves

# A probability near 1/vocabulary is subnormal in FP16. This power of two lifts it, and is undone.
_FP16_LIFT = 1024.0


@dataclass(frozen=True)
class VocabularyShard:
    """Which ids this rank's rows of the output weight stand for."""

    start: int
    size: int  # of the whole vocabulary, without padding
    group: Any = None  # the tensor-parallel group, where it has more than one rank

    def reduce(self, tensor: torch.Tensor, op: Any) -> torch.Tensor:
        if self.group is not None:
            dist.all_reduce(tensor, op=op, group=self.group)
        return tensor


class MaxZ:
    """A further loss on each token's squared largest logit. Like a MoE's, it is in the gradients and not in `loss`."""

    def __init__(self, weight: float, device: torch.device | str) -> None:
        self.weight = weight
        self._sums = torch.zeros(2, device=device)  # of the squares, and of the tokens

    def note(self, tops: torch.Tensor, mask: torch.Tensor | None) -> None:
        self._sums += torch.stack([_masked_sum(tops.square(), mask), _masked_sum(torch.ones_like(tops), mask)])

    def take(self) -> dict[str, torch.Tensor]:
        """Its weighted mean since the last call. Every rank must call it."""
        dist.all_reduce(self._sums)
        squares, tokens = self._sums.double()
        self._sums.zero_()
        return {"max_z_loss": self.weight * squares / torch.where(tokens == 0, 1, tokens)}


@dataclass
class _Sweep:
    losses: torch.Tensor  # [tokens]
    tops: torch.Tensor  # [tokens]: the largest logit
    hits: torch.Tensor | None  # [tokens]: the label was the likeliest id
    gradients: tuple[torch.Tensor, torch.Tensor] | None  # of the weighted sum: [tokens, h], [rows, h]
    logit_grads: torch.Tensor | None  # or, in their place, its gradient by the logits: [tokens, rows]


def exponentiate(logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Less each token's largest, in place. Returns those, and the sums."""
    if logits.is_cpu and gemm.method_of(gemm.SOFTMAX) == gemm.NATIVE:
        return calls.exponentiate(logits)
    top = logits.amax(1, keepdim=True).clamp_(min=-1e30)  # a rank's may all be padding
    return top, logits.sub_(top).exp_().sum(1, keepdim=True)


def _sweep(
    hidden: torch.Tensor,  # [tokens, h]
    weight: torch.Tensor,  # [rows, h]
    labels: torch.Tensor,  # [tokens]
    shard: VocabularyShard,
    token_weights: torch.Tensor | None = None,
    count_hits: bool = False,
    max_z: float = 0.0,
) -> _Sweep:
    """One pass over the logits. With `token_weights`, also the gradients of the losses' weighted sum."""
    hidden, weight = widened(hidden), widened(weight)
    tokens, rows = len(hidden), len(weight)
    chunk = chunk_size(tokens, rows, is_cpu=hidden.device.type == "cpu")
    real_rows = min(rows, max(0, shard.size - shard.start))
    local = (labels - shard.start).unsqueeze(1)
    is_here, row_of_label = (local >= 0) & (local < rows), local.clamp(0, rows - 1)

    def fp32(*shape: int) -> torch.Tensor:
        return hidden.new_empty(shape, dtype=torch.float32)

    large = host_buffers.take if hidden.is_cpu else fp32
    buffer = large(chunk, rows)
    hits = torch.empty_like(labels, dtype=torch.bool) if count_hits else None
    result = _Sweep(fp32(tokens), fp32(tokens), hits, None, None)
    if token_weights is not None and hidden.dtype == torch.bfloat16 and keeps_logit_grads(*hidden.shape):
        result.logit_grads = hidden.new_empty(tokens, rows)
    elif token_weights is not None:
        result.gradients = fp32(*hidden.shape), large(*weight.shape)
    lift = _FP16_LIFT if hidden.dtype == torch.float16 else 1.0
    is_fused = serves(Kernel.COMPILED_LOSS) and not max_z
    for start in range(0, tokens, chunk):
        span = slice(start, start + chunk)
        logits = buffer[: len(hidden[span])]
        product_into(logits, hidden[span], weight.T, "head")
        of_label = logits.gather(1, row_of_label[span])
        logits[:, real_rows:] = -torch.inf
        if count_hits or max_z:
            best, place = logits.max(1, keepdim=True)
        own_top, own_total = compiled.tops_and_totals(logits) if is_fused else exponentiate(logits)
        top = shard.reduce(own_top.clone(), dist.ReduceOp.MAX)
        result.tops[span] = top.squeeze(1)
        if count_hits or max_z:
            likeliest = shard.reduce(torch.where(best == top, place + shard.start, shard.size), dist.ReduceOp.MIN)
        if hits is not None:
            hits[span] = likeliest.squeeze(1) == labels[span]
        to_top = (own_top - top).exp_()
        own = own_total * to_top, torch.where(is_here[span], of_label - top, 0)
        total, of_label = shard.reduce(torch.stack(own), dist.ReduceOp.SUM)
        result.losses[span] = (total.log() - of_label).squeeze(1)
        if token_weights is None:
            continue

        # The logits' gradient is softmax minus one-hot.
        factors, late = token_weights[span].unsqueeze(1) * lift, None
        logit_grads = (
            logits if hidden.dtype == logits.dtype else None if result.logit_grads is None else result.logit_grads[span]
        )
        logit_grads = torch.empty_like(logits, dtype=hidden.dtype) if logit_grads is None else logit_grads
        if is_fused:
            compiled.logit_grads_into(logit_grads, logits, top, total, local[span], factors)
        else:
            odds = logits if shard.group is None else logits.mul_(to_top)
            odds.scatter_add_(1, row_of_label[span], -total * is_here[span])
            if max_z:
                odds.scatter_add_(1, place, 2 * max_z * top * total * (likeliest == place + shard.start))
            if logit_grads is odds:  # scaling the narrow matrices saves a pass over the wide one
                late = factors / total
            else:
                torch.mul(odds, factors / total, out=logit_grads)
        if result.gradients is not None:
            grad_hidden, grad_weight = result.gradients[0][span], result.gradients[1]
            product_into(grad_hidden, logit_grads, weight, "head")
            product_into(
                grad_weight, logit_grads.T, hidden[span] if late is None else hidden[span] * late, "head", add=start > 0
            )
            if late is not None:
                grad_hidden *= late
        del logit_grads
    host_buffers.give_back(buffer)
    if result.gradients is not None and lift != 1:
        for gradient in result.gradients:
            gradient /= lift
    return result


def _gradients(
    sweep: _Sweep, factor: torch.Tensor, hidden: torch.Tensor, weight: torch.Tensor, buffer: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """The sweep's, times the factor. The weight's is added to `buffer`, where there is one."""
    if (logit_grads := sweep.logit_grads) is not None:
        grad_hidden, scaled = (logit_grads @ weight).mul_(factor), hidden * factor.reshape(())
        if buffer is None:
            return grad_hidden, logit_grads.T @ scaled
        product_into(buffer, logit_grads.T, scaled, "head", add=True)
        return grad_hidden, nothing_more(weight)
    assert sweep.gradients is not None
    grad_hidden, grad_weight = sweep.gradients[0].mul_(factor).to(hidden.dtype), sweep.gradients[1]
    if buffer is None:
        return grad_hidden, grad_weight.mul_(factor).to(weight.dtype)
    buffer.addcmul_(grad_weight, factor)
    host_buffers.give_back(grad_weight)
    return grad_hidden, nothing_more(weight)


class _LinearCrossEntropy(torch.autograd.Function):
    """Returns each token's loss, their sum under the mask, and each token's largest logit.

    Given the mask, the forward pass takes the sum's gradients while it has the logits, so they are
    computed once. Any other use of the losses is right too, at the cost of computing them again.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        labels: torch.Tensor,
        mask: torch.Tensor | None,
        shard: VocabularyShard,
        max_z: float,
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        sweep = _sweep(hidden, weight, labels, shard, mask, max_z=max_z)
        ctx.mark_non_differentiable(sweep.tops)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(hidden, weight, labels, mask)
        # Without the outputs, which would hold this context in turn.
        ctx.shard, ctx.max_z = shard, max_z
        ctx.sweep = None if mask is None else replace(sweep, losses=mask, tops=mask)
        return sweep.losses, _masked_sum(sweep.losses, mask), sweep.tops

    @staticmethod
    def backward(ctx: Any, grad_losses: torch.Tensor | None, grad_sum: torch.Tensor | None, _grad_tops: None) -> Any:
        hidden, weight, labels, mask = ctx.saved_tensors
        sweep, ctx.sweep = ctx.sweep, None
        mask = hidden.new_ones(len(hidden), dtype=torch.float32) if mask is None else mask
        if grad_losses is None:
            assert grad_sum is not None
            factor, token_weights = grad_sum, mask
        else:
            wanted = grad_losses if grad_sum is None else grad_losses + grad_sum * mask
            factor = wanted.gather(0, wanted.abs().argmax(0, keepdim=True))
            token_weights = torch.where(factor == 0, 0, wanted / factor)
            if sweep and (is_capturing(mask) or not torch.equal(token_weights, mask)):  # a graph cannot ask
                sweep = None
        buffer = buffer_of(weight) if ctx.needs_input_grad[1] else None
        sweep = sweep or _sweep(hidden, weight, labels, ctx.shard, token_weights, max_z=ctx.max_z)
        return *_gradients(sweep, factor, hidden, weight, buffer), None, None, None, None


def _masked_sum(losses: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
    return (losses if mask is None else losses * mask).sum()


def linear_cross_entropy(
    hidden: torch.Tensor,
    weight: torch.Tensor,
    labels: torch.Tensor,
    mask: torch.Tensor | None,
    shard: VocabularyShard,
    max_z: MaxZ | None = None,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
    """The cross-entropy of `hidden @ weight.T`: each token's, their masked sum, and the hits.

    Hits are counted only where gradients are off. Under tp, the gradient of `hidden` is this rank's
    part, which the caller sums.
    """
    if torch.is_grad_enabled():
        losses, total, tops = _LinearCrossEntropy.apply(
            hidden, weight, labels, mask, shard, max_z.weight if max_z else 0
        )
        if max_z:
            max_z.note(tops, mask)
        return losses, total, None
    sweep = _sweep(hidden, weight, labels, shard, count_hits=True)
    return sweep.losses, _masked_sum(sweep.losses, mask), sweep.hits
