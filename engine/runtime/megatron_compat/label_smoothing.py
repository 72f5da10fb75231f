"""Has a user's label smoothing span the whole vocabulary, and none of its padding.

Megatron's `vocab_parallel_cross_entropy` smooths over this rank's rows, and torch's function over the padding too.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, wraps
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from megatron.core.ops.loss import cross_entropy
from megatron.training import get_args


@contextmanager
def whole_vocabulary_smoothed() -> Iterator[None]:
    """Users import the function by name, so it is the class behind it that is replaced."""
    mended = SimpleNamespace(apply=partial(_smoothed, cross_entropy._VocabParallelCrossEntropy))
    with (
        patch.object(cross_entropy, "_VocabParallelCrossEntropy", mended),
        patch.object(F, "cross_entropy", _without_padding(F.cross_entropy)),
    ):
        yield


def _without_padding(torchs: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    @wraps(torchs)
    def loss(input: torch.Tensor, target: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        is_plain = not args and kwargs.get("weight") is None and not target.is_floating_point()
        if kwargs.get("label_smoothing") and is_plain and input.shape[1:2] == (get_args().padded_vocab_size,):
            input = input[:, : get_args().vocab_size]
        return torchs(input, target, *args, **kwargs)

    return loss


def _smoothed(
    megatrons: Any, logits: torch.Tensor, labels: torch.Tensor, smoothing: float, group: Any, *rest: Any
) -> Any:
    """As Megatron defines it, the label gets 1 - smoothing, and the other ids share the rest."""
    if not smoothing:
        return megatrons.apply(logits, labels, smoothing, group, *rest)
    group = group or parallel_state.get_tensor_model_parallel_group()
    args = get_args()
    rows = logits.size(-1)
    size = rows * group.size()
    if size == args.padded_vocab_size:
        size = args.vocab_size
    first_id = group.rank() * rows
    is_here = (labels >= first_id) & (labels < first_id + rows)
    of_label = logits.gather(-1, (labels - first_id).clamp(0, rows - 1).unsqueeze(-1)).squeeze(-1).float() * is_here
    of_mean = logits[..., : max(0, size - first_id)].sum(-1, dtype=torch.float32) / size
    lead = tensor_parallel.reduce_from_tensor_model_parallel_region(of_label - of_mean, group=group)
    plain = megatrons.apply(logits.to(torch.float32, copy=True), labels, 0.0, group, *rest)  # it writes in its input
    return plain + smoothing * size / (size - 1) * lead
