"""ALiBi without a mask, so that FlashAttention can take it. All tensors are [batch, heads, sequence, head size].

A softmax ignores what is the same for all keys, so the penalty on the distance may be a reward on the key's position:
slope times position. That is a dot product too. Each query gets its slope in further columns, and each key its
position. Both come in two parts, since 16 bits hold neither.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from pretrain_engine.config.sizing import ALIBI_COLUMNS, ALIBI_MOST_KEYS
from pretrain_engine.kernels import sdpa
from pretrain_engine.kernels.opaque import opaque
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
    of_queries = _slope_columns(query.new_empty(0), [slope / scale for slope in slopes]).unsqueeze(1)
    return [
        torch.cat([query, of_queries.expand(*query.shape[:3], -1)], 3),
        torch.cat([key, of_keys.expand(*key.shape[:3], -1)], 3),
        F.pad(value, (0, ALIBI_COLUMNS)),
    ]


@opaque(lambda like, slopes: like.new_empty(len(slopes), ALIBI_COLUMNS))
def _slope_columns(like: Tensor, slopes: list[float]) -> Tensor:
    """The compiler would leave out a rounding to 16 bits and back. They are kept, since a host's copy stops a GPU."""
    caches = active().caches
    kept = caches.masks if caches else {}
    name = (*slopes, like.dtype, like.device)
    if name not in kept:
        exact = torch.tensor(slopes, device=like.device)
        coarse = exact.to(like.dtype)
        fine = (exact - coarse).to(like.dtype)
        kept[name] = F.pad(torch.stack([coarse, coarse, fine, fine], 1), (0, ALIBI_COLUMNS - 4))
    columns: Tensor = kept[name].clone()
    return columns
