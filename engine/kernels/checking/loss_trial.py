"""The trial of the Triton loss, in each form that a run builds it in."""

from typing import Any

import torch
import torch.nn.functional as F

from pretrain_engine.kernels.checking import trials
from pretrain_engine.kernels.checking.comparing import Sizes, gap, largest

_TOKENS = 67
_Z = 0.02  # large enough for a fault in either z-loss to show


def triton_loss(sizes: Sizes) -> float:
    """The whole head, and then the kernel alone with the hits, with the z-losses, and in its two launches for tp."""
    from pretrain_engine.kernels.triton.loss import TokenResults, cross_entropy

    real_rows = max(1, sizes.vocabulary_rows - 3)
    logits, token_weights = sizes.random((_TOKENS, sizes.vocabulary_rows), (_TOKENS,))
    logits *= 6  # of an even softmax, the gradient would show little beside the label's
    token_weights = token_weights.float()
    exact = logits[:, :real_rows].float().clone().requires_grad_()
    labels = torch.arange(_TOKENS, device=sizes.device) * 7919 % real_rows
    labels[::2] = exact.argmax(1)[::2]
    with torch.enable_grad():
        losses = F.cross_entropy(exact, labels, reduction="none")
        penalties = exact.logsumexp(1).square() + exact.max(1).values.square()
        (expected_grads,) = torch.autograd.grad(((losses + _Z * penalties) * token_weights).sum(), exact)
    expected_grads = F.pad(expected_grads, (0, sizes.vocabulary_rows - real_rows))

    found, tops, log_sums = torch.empty(3, _TOKENS, device=sizes.device)
    hits = torch.empty_like(labels, dtype=torch.bool)
    cross_entropy(logits, labels, TokenResults(found, tops, log_sums, hits), vocabulary=real_rows)
    gaps = [gap(found, losses.detach()), gap(hits, (exact.argmax(1) == labels).float())]
    for gathered in (None, _behind_a_rank_of_padding):
        grads = logits.clone()
        options: dict[str, Any] = {"gathered": gathered, "token_weights": token_weights, "z": _Z, "max_z": _Z}
        cross_entropy(grads, labels, TokenResults(found, tops, log_sums, None), vocabulary=real_rows, **options)
        gaps += [gap(found, losses.detach()), gap(grads, expected_grads)]
    return largest([trials.loss(sizes), *gaps])


def _behind_a_rank_of_padding(summaries: torch.Tensor) -> torch.Tensor:
    """As under tp, where the other rank's logits have no share in the softmax."""
    return torch.cat([torch.full_like(summaries, -1e30), summaries])
