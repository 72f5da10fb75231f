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

    @property
    def length(self) -> int:
        """Of the model's input, which lacks the last token."""
        return len(self.prompt) + len(self.generated.ids) - 1


@dataclass(frozen=True)
class MicroBatch:
    responses: list[Response]
    length: int
    bounds: tuple[float, float]  # of the ratio
    measured: list[tuple[list[Response], torch.Tensor]]  # takes `old` and `gap`, [2, responses], where they are missing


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
    mask, generators = torch.zeros(2, *shape, device="cpu")
    for row, response in enumerate(batch.responses):
        ids = torch.tensor(response.prompt + response.generated.ids)
        own = slice(len(response.prompt) - 1, response.length)
        tokens[row, : response.length] = ids[:-1]
        labels[row, : response.length] = ids[1:]
        mask[row, own] = 1
        generators[row, own] = torch.tensor(response.generated.log_probabilities)
    named = {"tokens": tokens, "labels": labels, "loss_mask": mask, "generators": generators}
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
    return output, partial(_loss, batch, tensors["loss_mask"].bool(), tensors["generators"])


def _loss(
    batch: MicroBatch, mask: torch.Tensor, generators: torch.Tensor, token_losses: torch.Tensor
) -> tuple[Any, ...]:
    def on_device(values: list[Any]) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.float64, device="cpu").to(mask.device, non_blocking=True)

    logs = -token_losses.double()
    responses = batch.responses
    own = torch.where(mask, torch.stack([logs, (logs.detach() - generators).abs()]), 0).sum(2)
    own = own / on_device([len(response.generated.ids) for response in responses])
    whole = own.detach().clone()
    group = parallel_state.get_context_parallel_group()
    if group.size() > 1:
        dist.all_reduce(whole, group=group)
    new = whole[0] + (own[0] - own[0].detach())  # the whole response's value, with this rank's part of the gradient
    is_first_pass = responses[0].old is None
    if is_first_pass:
        batch.measured.append((responses, whole))
    if is_first_pass:
        old = whole[0]
    else:
        old = on_device([response.old for response in responses])
    losses, clipped = gspo_losses(new, old, on_device([response.advantage for response in responses]), batch.bounds)
    # Megatron divides by the count of all positions, so each response weighs as much as its row has.
    report = {LM_LOSS: losses.detach().mean(), CLIPPED: clipped.float().mean()}
    return (losses.sum() * batch.length).float(), mask.new_full((), mask.numel(), dtype=torch.int), report
