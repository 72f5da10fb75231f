"""Compares the weights that several ranks hold. A checkpoint keeps one rank's, and would hide a difference."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import parallel_state
from megatron.core.fp8_utils import is_float8tensor

from pretrain_engine.runtime.ranks import Ranks
from pretrain_engine.runtime.shards import shards_of, tensor_entries

type Place = tuple[str, tuple[int, ...]]  # a checkpoint's key, and the shard's corner in that tensor

_LANES = 1024  # of 8 bytes
_SAMPLED = 4096
_ROUNDING = 1e-3
_LOWEST = torch.iinfo(torch.int64).min


def checksum(tensor: torch.Tensor) -> torch.Tensor:
    """Of its bits, in one pass over them. The sums wrap around."""
    values = tensor.dequantize() if is_float8tensor(tensor) else tensor
    data = values.detach().reshape(-1).view(torch.uint8)
    if data.storage_offset() % 8:
        data = data.clone()
    in_rows = len(data) // (8 * _LANES) * (8 * _LANES)
    lanes = F.pad(data[in_rows:], (0, 8 * _LANES - len(data) + in_rows)).view(torch.int64)
    if in_rows:  # a CPU sums contiguous lanes twice as fast as interleaved ones
        lanes += data[:in_rows].view(torch.int64).view(_LANES, -1).sum(1)
    # Odd factors lose no bit, and keep two lanes' differences from cancelling.
    factors = (torch.arange(_LANES, device=lanes.device) * 0x5851F42D4C957F2D) | 1
    return (lanes * factors).sum()


@dataclass(frozen=True)
class Difference:
    key: str
    layer: int | None
    groups: list[list[int]]  # the ranks that agree with one another, the most first
    may_be_rounding: bool

    def __str__(self) -> str:
        where = "" if self.layer is None else f" of layer {self.layer}"
        listed = " and ".join(map(_ranks_in_words, self.groups[:4]))
        return f"{self.key}{where} differs between {listed}{', and others' if self.groups[4:] else ''}"


def _ranks_in_words(ranks: list[int]) -> str:
    if len(ranks) == 1:
        return f"rank {ranks[0]}"
    return f"ranks {str(ranks[:8])[1:-1]}{', ...' if ranks[8:] else ''}"


@dataclass(frozen=True)
class _Copy:
    checksum: int
    place: tuple[int, int]  # its tp rank and its stage
    sample: torch.Tensor


class Replicas:
    """Every rank must make it, and call it."""

    def __init__(self, models: list[Any], ranks: Ranks) -> None:
        self._ranks = ranks
        # Other buffers, such as a batch norm's, may rightly follow each rank's data.
        entries = [
            entry
            for model in models
            for entry in tensor_entries(model)
            if isinstance(entry.data, torch.nn.Parameter) or entry.key.endswith("router.expert_bias")
        ]
        own = {_place(entry): entry.data for entry in entries}
        self._places = sorted(place for place, (_, count) in ranks.finders(own).items() if count > 1)
        self._own = {number: own[place] for number, place in enumerate(self._places) if place in own}

    @property
    def exist(self) -> bool:
        return bool(self._places)

    def differences(self) -> list[Difference]:
        """The weights must be whole: with the overlapped gather, they are not after a step."""
        if self._own:
            sums = torch.stack(list(map(checksum, self._own.values()))).tolist()
        else:
            sums = []
        own = dict(zip(self._own, sums, strict=True))
        extremes = torch.full((2, len(self._places)), _LOWEST, device="cpu")
        extremes[:, list(own)] = torch.tensor([sums, [~each for each in sums]], dtype=torch.int64, device="cpu")
        dist.all_reduce(extremes, op=dist.ReduceOp.MAX, group=self._ranks.group)
        unequal = (extremes[0] != ~extremes[1]).nonzero().flatten().tolist()
        if not unequal:
            return []
        place = parallel_state.get_tensor_model_parallel_rank(), parallel_state.get_pipeline_model_parallel_rank()
        copies = {number: _Copy(own[number], place, _sample(self._own[number])) for number in unequal if number in own}
        everyones = self._ranks.gather(copies)
        return [self._difference(number, everyones) for number in unequal]

    def _difference(self, number: int, everyones: list[dict[int, _Copy]]) -> Difference:
        by_sum: dict[int, list[int]] = {}
        for rank, theirs in enumerate(everyones):
            if number in theirs:
                by_sum.setdefault(theirs[number].checksum, []).append(rank)
        key, corner = self._places[number]
        is_stacked = ".layers." in key and not key.partition(".layers.")[2][0].isdigit()
        groups = sorted(by_sum.values(), key=len, reverse=True)
        copies = [theirs[number] for theirs in everyones if number in theirs]
        return Difference(key, corner[0] if is_stacked else None, groups, _may_be_rounding(copies))


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    values = (tensor.dequantize() if is_float8tensor(tensor) else tensor).detach().reshape(-1)
    return values[:: max(1, len(values) // _SAMPLED) | 1].to("cpu", torch.float32, copy=True)


def _may_be_rounding(copies: list[_Copy]) -> bool:
    """Each tp rank and stage sums its gradient over dp apart, and NCCL may add in another order in each."""
    agree_over_dp = len({(copy.place, copy.checksum) for copy in copies}) == len({copy.place for copy in copies})
    first = copies[0].sample
    return agree_over_dp and all((copy.sample - first).norm() <= _ROUNDING * first.norm() for copy in copies)


def _place(entry: Any) -> Place:
    return entry.key, tuple(map(int, shards_of(entry)[0].global_offset))


def not_saved(iteration: int, differences: list[Difference]) -> str:
    others = f" So do {len(differences) - 1} more." if differences[1:] else ""
    return (
        f"Step {iteration} is not saved, because weights that must be equal are not: {differences[0]}.{others} "
        "Earlier checkpoints are untouched. If it is a parameter that your own code added, its gradient is not "
        "summed over those ranks, and `pretrain-engine check` says how to mend that. Otherwise suspect their hardware."
    )
