"""Reads whole tensors from a model in training, on any layout, as `Matrices` does from a checkpoint."""

import operator
from collections import defaultdict
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.dist_checkpointing.mapping import is_main_replica
from megatron.core.fp8_utils import is_float8tensor

from pretrain_engine.runtime.ranks import Ranks
from pretrain_engine.runtime.shards import shards_of, tensor_entries


@dataclass(frozen=True)
class _Piece:
    owner: int
    number: int  # among its owner's
    box: tuple[slice, ...]  # in the matrix


class LiveMatrices:
    """Every rank must make it, and read the same matrices in the same order. Make a new one after a step."""

    def __init__(self, models: list[Any], ranks: Ranks) -> None:
        shards = (shard for model in models for entry in tensor_entries(model) for shard in shards_of(entry))
        self._own = [shard for shard in shards if is_main_replica(shard.replica_id)]
        self._rank = ranks.rank
        self._pieces: dict[tuple[str, tuple[int, ...]], list[_Piece]] = defaultdict(list)
        self.entries: dict[str, Any] = {}
        described = [(s.key, s.dtype, s.global_shape, s.global_offset, s.local_shape) for s in self._own]
        for owner, theirs in ranks.merged({ranks.rank: described} if described else {}, operator.or_).items():
            for number, (key, dtype, whole, corner, shape) in enumerate(theirs):
                self.entries[key] = SimpleNamespace(size=tuple(whole), properties=SimpleNamespace(dtype=dtype))
                corner = tuple(map(int, corner))
                lead = len(whole) - len(shape)
                box = tuple(slice(start, start + size) for start, size in zip(corner[lead:], shape, strict=True))
                self._pieces[key, corner[:lead]].append(_Piece(owner, number, box))

    def read(self, key: str, index: tuple[int, ...]) -> torch.Tensor:
        """The key's tensor at this index along its first axes, on this rank's device."""
        entry = self.entries[key]
        device = torch.cuda.current_device()
        matrix = torch.empty(entry.size[len(index) :], dtype=entry.properties.dtype, device=device)
        filled = 0
        for piece in self._pieces[key, index]:
            is_own = piece.owner == self._rank
            target = matrix[piece.box]
            values = _plain(self._own[piece.number].data) if is_own else target.contiguous()
            dist.broadcast(values, piece.owner)
            filled += target.copy_(values).numel()
        if filled != matrix.numel():
            raise RuntimeError(f"The ranks hold {filled} of the {matrix.numel()} numbers of {key} at {index}.")
        return matrix


def _plain(weights: torch.Tensor) -> torch.Tensor:
    weights = weights.detach()
    return (weights.dequantize() if is_float8tensor(weights) else weights).contiguous()
