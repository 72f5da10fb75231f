"""The output layer and the cross-entropy as one function, which holds only a chunk of the logits."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
import torch.distributed as dist

from pretrain_engine.config.sizing import chunk_size
from pretrain_engine.kernels.gemm import product_into, widened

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

    def take(self) -> dict[str, float]:
        """Its weighted mean since the last call. Every rank must call it."""
        dist.all_reduce(self._sums)
        squares, tokens = self._sums.tolist()
        self._sums.zero_()
        return {"max_z_loss": self.weight * squares / (tokens or 1)}


@dataclass
class _Sweep:
    losses: torch.Tensor  # [tokens]
    tops: torch.Tensor  # [tokens]: the largest logit
    hits: torch.Tensor | None  # [tokens]: the label was the likeliest id
    gradients: tuple[torch.Tensor, torch.Tensor] | None  # of the weighted sum: [tokens, h], [rows, h]


@lru_cache(maxsize=1)
def _cpu_buffer(*shape: int) -> torch.Tensor:
    """Kept, since the system takes back a block this large at once, and faults it in again page by page."""
    with torch.inference_mode(False):
        return torch.empty(shape, dtype=torch.float32, device="cpu")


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
    local = labels - shard.start
    is_here = ((local >= 0) & (local < rows)).unsqueeze(1)
    local = local.clamp(0, rows - 1).unsqueeze(1)

    def fp32(*shape: int) -> torch.Tensor:
        return hidden.new_empty(shape, dtype=torch.float32)

    buffer = _cpu_buffer(chunk, rows) if hidden.device.type == "cpu" else fp32(chunk, rows)
    result = _Sweep(
        fp32(tokens),
        fp32(tokens),
        torch.empty_like(labels, dtype=torch.bool) if count_hits else None,
        None if token_weights is None else (fp32(*hidden.shape), fp32(*weight.shape)),
    )
    lift = _FP16_LIFT if hidden.dtype == torch.float16 else 1.0
    for start in range(0, tokens, chunk):
        span = slice(start, start + chunk)
        logits = buffer[: len(hidden[span])]
        product_into(logits, hidden[span], weight.T)
        logits[:, real_rows:] = -torch.inf
        top = shard.reduce(logits.amax(1, keepdim=True), dist.ReduceOp.MAX)
        logits -= top
        result.tops[span] = top.squeeze(1)
        if count_hits or max_z:
            best, place = logits.max(1, keepdim=True)
            likeliest = shard.reduce(torch.where(best == 0, place + shard.start, shard.size), dist.ReduceOp.MIN)
        if result.hits is not None:
            result.hits[span] = likeliest.squeeze(1) == labels[span]
        of_label = torch.where(is_here[span], logits.gather(1, local[span]), 0)
        odds = logits.exp_()
        total, of_label = shard.reduce(torch.stack([odds.sum(1, keepdim=True), of_label]), dist.ReduceOp.SUM)
        result.losses[span] = (total.log() - of_label).squeeze(1)

        if token_weights is not None and result.gradients is not None:
            # The logits' gradient is softmax minus one-hot, made in the same buffer.
            odds.scatter_add_(1, local[span], -total * is_here[span])
            if max_z:
                odds.scatter_add_(1, place, 2 * max_z * top * total * (likeliest == place + shard.start))
            scale = token_weights[span].unsqueeze(1) * lift / total
            of_hidden, of_weight = result.gradients[0][span], result.gradients[1]
            if hidden.dtype == odds.dtype:  # scaling the narrow matrices saves a pass over the wide one
                product_into(of_hidden, odds, weight)
                of_hidden *= scale
                product_into(of_weight, odds.T, hidden[span] * scale, add=start > 0)
            else:
                slopes = torch.mul(odds, scale, out=torch.empty_like(odds, dtype=hidden.dtype))
                product_into(of_hidden, slopes, weight)
                product_into(of_weight, slopes.T, hidden[span], add=start > 0)
    if result.gradients is not None and lift != 1:
        for gradient in result.gradients:
            gradient /= lift
    return result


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
        ctx.shard, ctx.gradients, ctx.max_z = shard, sweep.gradients, max_z
        return sweep.losses, _masked_sum(sweep.losses, mask), sweep.tops

    @staticmethod
    def backward(ctx: Any, of_losses: torch.Tensor | None, of_sum: torch.Tensor | None, _of_tops: None) -> Any:
        hidden, weight, labels, mask = ctx.saved_tensors
        gradients, ctx.gradients = ctx.gradients, None
        mask = hidden.new_ones(len(hidden), dtype=torch.float32) if mask is None else mask
        if of_losses is None:
            assert of_sum is not None
            factor, token_weights = of_sum, mask
        else:
            wanted = of_losses if of_sum is None else of_losses + of_sum * mask
            factor = wanted.gather(0, wanted.abs().argmax(0, keepdim=True))
            token_weights = torch.where(factor == 0, 0, wanted / factor)
            if gradients is not None and not torch.equal(token_weights, mask):
                gradients = None
        gradients = gradients or _sweep(hidden, weight, labels, ctx.shard, token_weights, max_z=ctx.max_z).gradients
        assert gradients is not None
        of_hidden, of_weight = (gradient.mul_(factor) for gradient in gradients)
        return of_hidden.to(hidden.dtype), of_weight.to(weight.dtype), None, None, None, None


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
