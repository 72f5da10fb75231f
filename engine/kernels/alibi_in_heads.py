"""ALiBi without a mask, so that FlashAttention can take it. All tensors are [batch, heads, sequence, head size].

A softmax ignores what is the same for all keys, so the penalty on the distance may be a reward on the key's position:
slope times position. That is a dot product too. Each query gets its slope in further columns, and each key its
position. Both come in two parts, since 16 bits hold neither.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_compiling

from pretrain_engine.config.sizing import ALIBI_COLUMNS, ALIBI_MOST_KEYS
from pretrain_engine.kernels import sdpa
from pretrain_engine.runtime.fast_kernels import active

_PART = 256  # BF16 holds all whole numbers up to it


def fits(query: Tensor, keys: int) -> bool:
    return keys <= ALIBI_MOST_KEYS and sdpa.has_flash(query.new_empty(0, 0, 0, query.size(3) + ALIBI_COLUMNS))


def widened(query: Tensor, key: Tensor, value: Tensor, slopes: tuple[float, ...], scale: float) -> list[Tensor]:
    """The kernel wants values of the same size, so its result has further columns too, which are zero."""
    positions = torch.arange(key.size(2), device=key.device) - key.size(2) // 2
    fine = positions % _PART
    coarse = positions - fine
    of_keys = F.pad(torch.stack([coarse, fine, coarse, fine], 1).to(key.dtype), (0, ALIBI_COLUMNS - 4))
    of_queries = _slope_columns(query, slopes, scale).unsqueeze(1)
    return [
        torch.cat([query, of_queries.expand(*query.shape[:3], -1)], 3),
        torch.cat([key, of_keys.expand(*key.shape[:3], -1)], 3),
        F.pad(value, (0, ALIBI_COLUMNS)),
    ]


def _slope_columns(query: Tensor, slopes: tuple[float, ...], scale: float) -> Tensor:
    """[heads, columns]. They are kept, since a copy from the host would stop a GPU."""
    caches = None if is_compiling() else active().caches
    name = (slopes, scale, query.dtype, query.device)
    if caches and name in caches.masks:
        kept: Tensor = caches.masks[name]
        return kept
    rows = []
    for slope in slopes:  # in Python, since the compiler would leave out a rounding to 16 bits and back
        fraction, exponent = math.frexp(slope / scale)
        coarse = math.ldexp(math.floor(fraction * _PART) / _PART, exponent)
        fine = slope / scale - coarse
        rows.append([coarse, coarse, fine, fine] + [0.0] * (ALIBI_COLUMNS - 4))
    columns = torch.tensor(rows, dtype=query.dtype, device=query.device)
    if caches:
        caches.masks[name] = columns
    return columns
