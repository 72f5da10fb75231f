"""Scores held-out data: token-weighted loss, perplexity, bits per byte and next-token accuracy."""

import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state

from pretrain_engine.data.loader import Feed, seeded_on_device
from pretrain_engine.data.tokenizer import Tokenizer
from pretrain_engine.kernels.head import LossHead, heads_of
from pretrain_engine.runtime.chunks import Chunks, from_last_stage
from pretrain_engine.runtime.losses import LM_LOSS
from pretrain_engine.training.batch_source import HeldOutPass


def score(trainer: Chunks, held_out: HeldOutPass, tokenizer: Tokenizer | None) -> dict[str, Any]:
    """The measured keys of a `valid` or `test` record. Every rank must call it."""
    heads = heads_of(trainer.models)
    sizes = tokenizer.bytes_by_id if tokenizer and heads else None
    # The last entry stands for every id that the tokenizer lacks.
    token_bytes = torch.tensor([*(sizes or ()), 0], dtype=torch.float32, device=torch.cuda.current_device())

    def forward_step(feed: Feed | None, model: torch.nn.Module) -> Any:
        output, loss_func = trainer.forward(feed, model)

        def with_hits(output: Any) -> Any:
            loss, tokens, report = loss_func(output)
            sums = report[LM_LOSS]
            return loss, tokens, torch.cat([sums, _counts(heads[-1] if heads else None, feed, token_bytes)])

        return output, with_hits

    with seeded_on_device(0):  # what a forward step draws here must not move the training's random numbers
        reports = trainer.evaluate(forward_step, list(held_out.feeds), len(held_out.weights))
    for feed in filter(None, held_out.feeds):
        feed.close()
    sums = [0.0] * 5
    if reports:  # the last stage
        rows = torch.stack(reports).double()  # [micro-batches, 5]
        total = rows.new_tensor(held_out.weights) @ rows
        dist.all_reduce(total, group=parallel_state.get_data_parallel_group(with_context_parallel=True))
        sums = total.tolist()
    loss_sum, tokens, hits, judged, text_bytes = from_last_stage(sums)
    loss = loss_sum / tokens if tokens else math.nan
    return {
        "loss": loss,
        "perplexity": math.inf if loss > 700 else math.exp(loss),
        "bits_per_byte": loss_sum / math.log(2) / text_bytes if text_bytes else None,
        "accuracy": hits / judged if judged else None,
        "tokens": round(tokens),
    }


def _counts(head: LossHead | None, feed: Feed | None, token_bytes: torch.Tensor) -> torch.Tensor:
    """[right predictions, unmasked tokens, their bytes] of the head's last call."""
    if head is None or head.scored is None:  # the forward step took logits, and made its own loss
        return token_bytes.new_zeros(3)
    scored = head.scored
    head.scored = None
    mask = scored.mask
    if mask is None and feed is not None and isinstance(feed.last, Mapping):  # a step that keeps it to itself
        mask = feed.last.get("loss_mask")
    if mask is None or mask.shape != scored.hits.shape:
        mask = torch.ones_like(scored.hits)
    mask = mask.to(scored.hits.device, torch.float32)
    predicted_bytes = token_bytes[scored.labels.clamp(0, len(token_bytes) - 1)]
    return torch.stack([(scored.hits * mask).sum(), mask.sum(), (predicted_bytes * mask).sum()])
