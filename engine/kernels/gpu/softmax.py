"""The two passes of the cross-entropy over a chunk of FP32 logits, [tokens, rows]. Rows from `real` are padding."""

import torch
import triton
import triton.language as tl

_BLOCK = 4096


@triton.jit
def _sums(
    logits: tl.tensor, tops: tl.tensor, totals: tl.tensor, rows: tl.tensor, real: tl.tensor, BLOCK: tl.constexpr
) -> None:
    token = tl.program_id(0).to(tl.int64)
    ids = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = tl.where(ids < real, tl.load(logits + token * rows + ids, ids < rows), -float("inf"))
    top = tl.maximum(tl.max(values), -1e30)  # a block may be all padding
    place = token * tl.num_programs(1) + tl.program_id(1)
    tl.store(tops + place, top)
    tl.store(totals + place, tl.sum(tl.exp(values - top)))


@triton.jit
def _slopes(
    logits: tl.tensor,
    tops: tl.tensor,
    totals: tl.tensor,
    labels: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    real: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    ids = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = tl.where(ids < real, tl.load(logits + token * rows + ids, ids < rows), -float("inf"))
    odds = tl.exp(values - tl.load(tops + token)) / tl.load(totals + token)
    slopes = tl.where(ids == tl.load(labels + token), odds - 1, odds) * tl.load(weights + token)
    tl.store(out + token * rows + ids, slopes, ids < rows)


def _grid(logits: torch.Tensor) -> tuple[int, int]:
    return len(logits), -(-logits.size(1) // _BLOCK)


def sums_by_block(logits: torch.Tensor, real: int) -> tuple[torch.Tensor, torch.Tensor]:
    """[tokens, blocks]: the largest logit, and the sum of the exponentials of all that are less it."""
    tops, totals = logits.new_empty(_grid(logits)), logits.new_empty(_grid(logits))
    _sums[_grid(logits)](logits, tops, totals, logits.size(1), real, _BLOCK)
    return tops, totals


def slopes_into(out: torch.Tensor, logits: torch.Tensor, real: int, *by_token: torch.Tensor) -> None:
    """Softmax less one-hot, weighed. `by_token` are the tops, the totals, the labels' rows and the weights."""
    _slopes[_grid(logits)](logits, *(each.contiguous() for each in by_token), out, logits.size(1), real, _BLOCK)
