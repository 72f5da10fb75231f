"""The trial of the Triton loss, in each form that a run builds it in."""

import torch
import torch.nn.functional as F

from pretrain_engine.kernels.checking import trials
from pretrain_engine.kernels.checking.comparing import Sizes, gap, largest

_TOKENS = 67
_Z = 0.02  # large enough for a fault in either z-loss to show


def triton_loss(sizes: Sizes) -> float:
    """The whole head, and then the kernel alone with the z-losses and with the hits."""
    from pretrain_engine.kernels.triton.loss import TokenResults, cross_entropy

    real_rows = max(1, sizes.vocabulary_rows - 3)
    logits, token_weights = sizes.random((_TOKENS, sizes.vocabulary_rows), (_TOKENS,))
    token_weights = token_weights.float()
    exact = logits[:, :real_rows].float().clone().requires_grad_()
    labels = torch.arange(_TOKENS, device=sizes.device) * 7919 % real_rows
    labels[::2] = exact.argmax(1)[::2]
    with torch.enable_grad():
        losses = F.cross_entropy(exact, labels, reduction="none")
        penalties = exact.logsumexp(1).square() + exact.max(1).values.square()
        (expected_grads,) = torch.autograd.grad(((losses + _Z * penalties) * token_weights).sum(), exact)

    by_token = [torch.empty_like(token_weights) for _ in range(3)]
    hits = torch.empty_like(labels, dtype=torch.bool)
    cross_entropy(logits, labels, TokenResults(by_token[0], by_token[1], by_token[2], hits), vocabulary=real_rows)
    gaps = [gap(by_token[0], losses.detach()), gap(hits, (exact.argmax(1) == labels).float())]
    results = TokenResults(by_token[0], by_token[1], by_token[2], None)
    cross_entropy(logits, labels, results, vocabulary=real_rows, token_weights=token_weights, z=_Z, max_z=_Z)
    gaps.append(gap(logits, F.pad(expected_grads, (0, sizes.vocabulary_rows - real_rows))))
    return largest([trials.loss(sizes), *gaps])
