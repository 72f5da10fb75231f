"""GSPO's loss (Zheng et al. 2025, Group Sequence Policy Optimization), as a forward step on any layout."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.utils import get_batch_on_this_cp_rank

from pretrain_engine.objectives.gspo.generation import Generated
from pretrain_engine.runtime.losses import LM_LOSS

CLIPPED = "clipped_share"
_LARGEST_LOG_RATIO = 20  # one token that has become far rarer must not overflow the step


@dataclass
class Response:
    place: str  # of its row
    prompt: list[int]
    generated: Generated
    reward: float
    advantage: float
    # From the trainer's forward pass with the weights that generated it: the mean log-probability of its tokens,
    # and their mean distance from the generator's.
    old: float | None = None
    gap: float | None = None
    weight: float | None = None  # the mean of its tokens' truncated importance weights, if those are asked for
    reference: list[float] | None = None  # each token's log-probability under the model that the run started from

    @property
    def length(self) -> int:
        """Of the model's input, which lacks the last token."""
        return len(self.prompt) + len(self.generated.ids) - 1


@dataclass(frozen=True)
class MicroBatch:
    responses: list[Response]
    length: int
    bounds: tuple[float, float]  # of the ratio
    measured: list[tuple[list[Response], torch.Tensor]]  # takes `old`, `gap` and `weight`, where they are missing
    kl_coefficient: float = 0.0
    tis_clip: float | None = None


def gspo_losses(
    new: torch.Tensor, old: torch.Tensor, advantages: torch.Tensor, bounds: tuple[float, float]
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each response's negated objective, and whether clipping took its gradient. The first two are token means."""
    ratio = (new - old).exp()
    plain = ratio * advantages
    clipped = ratio.clamp(*bounds) * advantages
    return -torch.minimum(plain, clipped), clipped < plain


def _tensors(batch: MicroBatch) -> dict[str, torch.Tensor]:
    """[responses, this rank's part of the sequence]. Padding comes last, where no token attends to it."""
    shape = (len(batch.responses), batch.length)
    tokens, labels = torch.zeros(2, *shape, dtype=torch.long, device="cpu")
    mask, generators, references = torch.zeros(3, *shape, device="cpu")
    for row, response in enumerate(batch.responses):
        ids = torch.tensor(response.prompt + response.generated.ids)
        own = slice(len(response.prompt) - 1, response.length)
        tokens[row, : response.length] = ids[:-1]
        labels[row, : response.length] = ids[1:]
        mask[row, own] = 1
        generators[row, own] = torch.tensor(response.generated.log_probabilities)
        if response.reference:
            references[row, own] = torch.tensor(response.reference)
    named = {"tokens": tokens, "labels": labels, "loss_mask": mask, "generators": generators}
    named["references"] = references
    named["position_ids"] = torch.arange(batch.length).repeat(shape[0], 1)
    named = {name: tensor.to(torch.cuda.current_device(), non_blocking=True) for name, tensor in named.items()}
    group = parallel_state.get_context_parallel_group()
    if group.size() > 1:
        named = get_batch_on_this_cp_rank(named, False, group)
    return named


def forward_step(
    batches: Iterator[MicroBatch], model: Any, return_schedule_plan: bool = False
) -> tuple[Any, Callable[..., Any]]:
    batch = next(batches)
    tensors = _tensors(batch)
    call = model.build_schedule_plan if return_schedule_plan else model
    output = call(tensors["tokens"], tensors["position_ids"], None, labels=tensors["labels"])
    return output, partial(_loss, batch, tensors)


def reference_step(batches: Iterator[MicroBatch], model: Any) -> tuple[Any, Callable[..., Any]]:
    """Its report is each response with the log-probabilities of its tokens."""
    batch = next(batches)
    tensors = _tensors(batch)

    def report(token_losses: torch.Tensor) -> tuple[Any, ...]:
        logs = token_losses.new_zeros(len(batch.responses), batch.length)
        logs.scatter_(1, tensors["position_ids"], -token_losses)
        dist.all_reduce(logs, group=parallel_state.get_context_parallel_group())
        rows = zip(batch.responses, logs.tolist(), strict=True)
        measured = [(each, row[len(each.prompt) - 1 : each.length]) for each, row in rows]
        return logs.new_zeros(()), logs.new_ones((), dtype=torch.int), measured

    return model(tensors["tokens"], tensors["position_ids"], None, labels=tensors["labels"]), report


def _loss(batch: MicroBatch, tensors: dict[str, torch.Tensor], token_losses: torch.Tensor) -> tuple[Any, ...]:
    mask = tensors["loss_mask"].bool()

    def on_device(values: list[Any]) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.float64, device="cpu").to(mask.device, non_blocking=True)

    logs = -token_losses.double()
    responses = batch.responses
    above_the_generator = logs.detach() - tensors["generators"]
    weights = above_the_generator.exp().clamp(max=batch.tis_clip or 1)
    # Schulman's k3, which estimates the divergence from the reference and is never negative.
    below_the_reference = torch.where(mask, tensors["references"] - logs, 0).clamp(max=_LARGEST_LOG_RATIO)
    divergences = below_the_reference.exp() - below_the_reference - 1
    own = torch.where(mask, torch.stack([logs, above_the_generator.abs(), weights, divergences]), 0).sum(2)
    own = own / on_device([len(response.generated.ids) for response in responses])
    whole = own.detach().clone()
    group = parallel_state.get_context_parallel_group()
    if group.size() > 1:
        dist.all_reduce(whole, group=group)
    new, _, _, divergence = whole + (own - own.detach())  # the whole response's, with this rank's part of the gradient
    is_first_pass = responses[0].old is None
    if is_first_pass:
        batch.measured.append((responses, whole[:3]))
        old = whole[0]
        weight = whole[2]
    else:
        old = on_device([response.old for response in responses])
        weight = on_device([1.0 if response.weight is None else response.weight for response in responses])
    losses, clipped = gspo_losses(new, old, on_device([response.advantage for response in responses]), batch.bounds)
    report = {CLIPPED: clipped.float().mean()}
    if batch.tis_clip:
        losses = losses * weight
    if batch.kl_coefficient and responses[0].reference:
        losses = losses + batch.kl_coefficient * divergence
        report["kl"] = divergence.detach().mean()
    report[LM_LOSS] = losses.detach().mean()
    # Megatron divides by the count of all positions, so each response weighs as much as its row has.
    return (losses.sum() * batch.length).float(), mask.new_full((), mask.numel(), dtype=torch.int), report
