"""What attention makes of the distance to a key: ALiBi's penalty, and a sliding window."""

from dataclasses import dataclass
from functools import lru_cache

import torch

_ALIGNMENT = 16  # a GPU's kernel copies a mask whose rows are not a multiple of this


def alibi_slopes(heads: int) -> list[float]:
    """A geometric series for the largest power of two, and for further heads the values between its terms."""
    whole = 1 << heads.bit_length() - 1
    steps = [*range(2, 2 * whole + 1, 2), *range(1, 2 * (heads - whole), 2)]
    return [2 ** (-4 * step / whole) for step in steps]


@dataclass(frozen=True)
class Distances:
    slopes: tuple[float, ...] | None = None  # of this rank's heads
    reach: int | None = None  # the earlier keys that a query sees

    def matter(self, keys: int) -> bool:
        return self.slopes is not None or (self.reach is not None and self.reach < keys - 1)

    def bias(self, distance: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """[1, heads or 1, *distance.shape], to add to the scores. A later key has a negative distance."""
        slopes = torch.tensor(self.slopes or [0.0], device=distance.device).view(1, -1, *[1] * distance.dim())
        is_hidden = (distance < 0) if self.reach is None else (distance < 0) | (distance > self.reach)
        return (slopes * -distance).to(dtype).masked_fill_(is_hidden, -torch.inf)

    def for_reversed_queries(self, query: torch.Tensor, keys: int) -> torch.Tensor:
        """With the queries reversed, a distance depends on i + j alone, so windows on one vector are the mask."""
        queries = query.size(2)
        line = self.bias(keys - 1 - torch.arange(queries + keys - 1, device=query.device), query.dtype)
        return line.as_strided((1, line.size(1), queries, keys), (line.stride(0), line.stride(1), 1, 1))

    def dense(self, query: torch.Tensor, keys: int, longest: int) -> torch.Tensor:
        """A view of one square, which all layers and all documents of up to `longest` tokens share."""
        return _square(self, longest, query.dtype, query.device)[:, :, keys - query.size(2) : keys, :keys]


@lru_cache(maxsize=1)
def _square(distances: Distances, length: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    with torch.inference_mode(False):
        places = torch.arange(length + -length % _ALIGNMENT, device=device)
        return distances.bias(places.unsqueeze(1) - places, dtype)
