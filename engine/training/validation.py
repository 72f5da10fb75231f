"""Scores held-out data: token-weighted loss, perplexity and next-token accuracy."""

import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state

from pretrain_engine.data.loader import Feed, seeded_on_device
from pretrain_engine.kernels.head import LossHead
from pretrain_engine.runtime.chunks import Chunks, from_last_stage
from pretrain_engine.runtime.losses import LM_LOSS
from pretrain_engine.training.batch_source import HeldOutPass


def score(trainer: Chunks, held_out: HeldOutPass) -> dict[str, Any]:
    """The measured keys of a `valid` or `test` record. Every rank must call it."""
    heads = [module for model in trainer.models for module in model.modules() if isinstance(module, LossHead)]

    def forward_step(feed: Feed | None, model: torch.nn.Module) -> Any:
        output, loss_func = trainer.forward(feed, model)

        def with_hits(output: Any) -> Any:
            loss, tokens, report = loss_func(output)
            sums = report[LM_LOSS]
            return (
                loss,
                tokens,
                torch.cat([sums, _hits(heads[-1], feed) if heads else torch.zeros_like(sums)]),
            )

        return output, with_hits

    with seeded_on_device(0):  # what a forward step draws here must not move the training's random numbers
        reports = trainer.evaluate(forward_step, list(held_out.feeds), len(held_out.weights))
    for feed in filter(None, held_out.feeds):
        feed.close()
    sums = [0.0] * 4
    if reports:  # the last stage
        rows = torch.stack(reports).double()  # [micro-batches, 4]
        total = rows.new_tensor(held_out.weights) @ rows
        dist.all_reduce(total, group=parallel_state.get_data_parallel_group(with_context_parallel=True))
        sums = total.tolist()
    loss_sum, tokens, hits, judged = from_last_stage(sums)
    loss = loss_sum / tokens if tokens else math.nan
    return {
        "loss": loss,
        "perplexity": math.inf if loss > 700 else math.exp(loss),
        "accuracy": hits / judged if judged else None,
        "tokens": round(tokens),
    }


def _hits(head: LossHead, feed: Feed | None) -> torch.Tensor:
    """[right predictions, unmasked tokens] of the head's last call."""
    scored = head.scored
    head.scored = None
    if scored is None:  # the forward step took logits, and made its own loss
        return torch.zeros(2, device=torch.cuda.current_device())
    mask = scored.mask
    if mask is None and feed is not None and isinstance(feed.last, Mapping):  # a step that keeps it to itself
        mask = feed.last.get("loss_mask")
    if mask is None or mask.shape != scored.hits.shape:
        mask = torch.ones_like(scored.hits)
    mask = mask.to(scored.hits.device, torch.float32)
    return torch.stack([(scored.hits * mask).sum(), mask.sum()])
