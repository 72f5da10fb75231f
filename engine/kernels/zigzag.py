"""How context parallelism deals out a sequence: rank r of n has pieces r and 2n-1-r. The sequence is the first axis."""

import torch


def in_order(by_rank: torch.Tensor, ranks: int) -> torch.Tensor:
    """The sequence, from all ranks' shares one after another."""
    pieces = by_rank.chunk(2 * ranks)
    return torch.cat([*pieces[0::2], *reversed(pieces[1::2])])


def by_rank(sequence: torch.Tensor, ranks: int) -> torch.Tensor:
    """The inverse."""
    pieces = sequence.chunk(2 * ranks)
    return torch.cat([piece for rank in range(ranks) for piece in (pieces[rank], pieces[-1 - rank])])
