"""The output head of both kernel sets: Megatron's output layer, with the loss fused into it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.models.gpt import GPTModel

from pretrain_engine.config.errors import Problem, raise_if_any
from pretrain_engine.kernels.cross_entropy import VocabularyShard, linear_cross_entropy
from pretrain_engine.kernels.penalties import LogitPenalties
from pretrain_engine.runtime.megatron_compat.output_processor import become, has_a_stock_head, use_when_labelled

_PADDING_LOGIT = -3e4  # within FP16


@dataclass(frozen=True)
class Scored:
    """The head's last call without gradients. Each is [batch, sequence]."""

    hits: torch.Tensor
    labels: torch.Tensor
    mask: torch.Tensor | None


class LossHead(tensor_parallel.ColumnParallelLinear):
    """Returns logits as before. With `labels`, it returns each token's loss instead.

    The loss is taken inside this module's call, because that call is what makes DDP wait for the
    gather of its weight.
    """

    vocabulary: VocabularyShard
    normalizes: bool = False
    temperature: float = 1.0  # divides the logits of the loss
    penalties: LogitPenalties | None = None
    skips_unpredicted: bool = False  # a token outside a mask of `only_for_the_sum` gets the loss 0, and costs nothing
    scored: Scored | None = None

    def forward(
        self,
        input_: torch.Tensor,  # [sequence, batch, hidden]
        weight: torch.Tensor | None = None,
        *args: Any,
        labels: torch.Tensor | None = None,  # [batch, sequence]
        loss_mask: torch.Tensor | None = None,
        is_auxiliary: bool = False,  # the penalties are for the model's own logits
        **kwargs: Any,
    ) -> Any:
        if self.normalizes:
            stored = self.weight if weight is None else weight
            weight = F.normalize(stored.float()).to(stored.dtype)
        if labels is None:
            return super().forward(input_, weight, *args, **kwargs)
        weight = self.weight if weight is None else weight
        if self.sequence_parallel:
            hidden = tensor_parallel.gather_from_sequence_parallel_region(input_, group=self.tp_group)
        else:
            hidden = tensor_parallel.copy_to_tensor_model_parallel_region(input_, group=self.tp_group)
        hidden = hidden if self.temperature == 1 else hidden / self.temperature
        mask = None if loss_mask is None else loss_mask.reshape(labels.shape).float()
        skips = self.skips_unpredicted and getattr(loss_mask, "is_only_for_the_sum", False)
        score = _on_predicted_tokens if skips else linear_cross_entropy
        flat_losses, total, hits = score(
            hidden.flatten(0, 1).to(weight.dtype),
            weight,
            labels.T.flatten(),
            None if mask is None else mask.T.flatten(),
            self.vocabulary,
            None if is_auxiliary else self.penalties,
        )
        self.scored = None if hits is None else Scored(hits.view(labels.T.shape).T, labels, mask)
        losses = flat_losses.view(labels.T.shape).T.contiguous()
        vars(losses)["masked_sum"] = (loss_mask, total, losses._version)
        return losses


def _on_predicted_tokens(
    hidden: torch.Tensor,
    weight: torch.Tensor,
    labels: torch.Tensor,
    mask: torch.Tensor | None,
    shard: VocabularyShard,
    penalties: LogitPenalties | None = None,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
    """As `linear_cross_entropy`. Finding those tokens makes the host wait for a GPU once."""
    assert mask is not None
    is_taken = mask != 0
    is_taken[0] = True  # so that a rank without any still gives the weight its gradient, for which the others wait
    taken = is_taken.nonzero().squeeze(1)
    losses, total, hits = linear_cross_entropy(hidden[taken], weight, labels[taken], mask[taken], shard, penalties)

    def in_place(values: torch.Tensor) -> torch.Tensor:
        return values.new_zeros(len(labels)).index_copy(0, taken, values)

    return in_place(losses), total, None if hits is None else in_place(hits)


def heads_of(models: list[torch.nn.Module]) -> list[LossHead]:
    return [module for model in models for module in model.modules() if isinstance(module, LossHead)]


def only_for_the_sum(loss_mask: torch.Tensor) -> torch.Tensor:
    """Tells the head that nothing but `masked_sum` will read the losses that it computes with this mask."""
    vars(loss_mask)["is_only_for_the_sum"] = True
    return loss_mask


def masked_sum(losses: torch.Tensor, loss_mask: torch.Tensor) -> torch.Tensor:
    """`(losses * loss_mask).sum()`.

    Where the losses come straight from the head, this is the head's own sum. Its backward pass then
    knows how the losses were used, and need not stop a GPU to find out.
    """
    mask, total, version = getattr(losses, "masked_sum", (None, losses, -1))
    if mask is loss_mask and version == losses._version:
        return total
    return (losses.float() * loss_mask).sum()


def install_head(
    model: torch.nn.Module,
    vocab_size: int,
    padded_vocab_size: int,
    normalizes: bool = False,
    penalties: LogitPenalties | None = None,
) -> None:
    """Fuses the loss of each `GPTModel` in the model, unless the user has changed how it is computed."""
    for gpt in model.modules():
        layer = getattr(gpt, "output_layer", None)
        if not isinstance(gpt, GPTModel) or layer is None:
            continue
        is_stock = has_a_stock_head(gpt)
        if isinstance(layer, tensor_parallel.ColumnParallelLinear) and gpt.vocab_size == padded_vocab_size:
            layer.register_forward_hook(partial(_without_padding, vocab_size))
        if not is_stock:
            continue
        group = layer.tp_group
        become(layer, LossHead)
        layer.normalizes = normalizes
        layer.penalties = penalties
        layer.vocabulary = VocabularyShard(
            start=group.rank() * layer.output_size_per_partition,
            size=predicted_ids(gpt, vocab_size, padded_vocab_size),
            group=group if group.size() > 1 else None,
        )
        use_when_labelled(gpt, _loss_from_hidden_states)
    has_head = any(isinstance(module, LossHead) for module in model.modules())
    if has_head or not getattr(model, "post_process", True):
        return
    asked = [*(["normalize_output_layer"] if normalizes else []), *(penalties.keywords if penalties else [])]
    raise_if_any(
        Problem(
            f"{name} acts in the output layer of a stock GPTModel, and this model has none.",
            "Remove it, or compute it in your model.",
            keywords=[name],
        )
        for name in asked
    )


def _without_padding(vocab_size: int, layer: Any, _inputs: Any, output: Any) -> Any:
    """The padding's logits get no probability in a user's own loss. They stay finite, for products with 0."""
    if not isinstance(output, tuple):  # the fused loss's result
        return output
    logits, *rest = output
    is_whole = logits.size(-1) == layer.output_size
    if is_whole:
        first_id = 0
    else:
        first_id = layer.tp_group.rank() * layer.output_size_per_partition
    if first_id + logits.size(-1) <= vocab_size:
        return output
    is_padding = torch.arange(first_id, first_id + logits.size(-1), device=logits.device) >= vocab_size
    return logits.masked_fill(is_padding, _PADDING_LOGIT), *rest


def predicted_ids(gpt: Any, vocab_size: int, padded_vocab_size: int) -> int:
    """A model with a size of its own has no padding that we know of."""
    if gpt.vocab_size == padded_vocab_size:
        return vocab_size
    return int(gpt.vocab_size)


def summed_loss(**arguments: Any) -> torch.Tensor:
    """An `output_processor` for a model with a `LossHead`."""
    return masked_sum(_loss_from_hidden_states(**arguments), arguments["loss_mask"])


def _loss_from_hidden_states(
    *,
    hidden_states: torch.Tensor,
    output_layer: LossHead,
    output_weight: torch.Tensor | None,
    labels: torch.Tensor,
    loss_mask: torch.Tensor | None,
    scale_logits: Callable[[torch.Tensor], torch.Tensor],
    **_: Any,
) -> Any:
    # muP multiplies the logits by a constant, which is the same as multiplying their input.
    return output_layer(scale_logits(hidden_states), weight=output_weight, labels=labels, loss_mask=loss_mask)
