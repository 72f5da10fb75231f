"""Sends rows to the ranks that hold their experts, and the results back, through Megatron's exchanges.

The number of rows that arrive changes with every call, so these two calls divide a compiled layer. What lies between
them is compiled once, for any number.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from torch import Tensor

_FEWEST_ROWS = 2  # the compiler treats 0 and 1 as cases of their own


@dataclass(frozen=True)
class Traffic:
    """In rows."""

    room: int  # for all of this rank's routes, of which the last may have no expert
    sent: list[int]  # to each ep rank
    received: list[int]  # from each
    gathered: list[int]  # what each of the experts' tp ranks has received


@dataclass(frozen=True)
class ExpertExchange:
    ep: Any  # process groups
    tp: Any  # the experts' own
    both: Any

    @torch.compiler.disable
    def to_the_experts(self, rows: Tensor, weights: Tensor, counts: Tensor) -> tuple[Tensor, Tensor, Tensor, Traffic]:
        """Takes rows that are sorted by expert. Returns those that arrive, their weights and their local experts."""
        ep = self.ep
        tp = self.tp
        of_all = tensor_parallel.gather_from_sequence_parallel_region(counts, group=self.both)
        # By the sender's tp rank and ep rank, the receiver's ep rank, and its expert.
        of_all = of_all.view(ep.size(), tp.size(), ep.size(), -1).transpose(0, 1)
        arriving = of_all[:, :, ep.rank()].flatten()
        local_experts = torch.arange(len(arriving), device=counts.device) % of_all.size(3)
        by_rank = of_all.sum(3).cpu()  # the layer's one wait for the device
        traffic = Traffic(
            room=len(rows),
            sent=by_rank[tp.rank(), ep.rank()].tolist(),
            received=by_rank[tp.rank(), :, ep.rank()].tolist(),
            gathered=by_rank[:, :, ep.rank()].sum(1).tolist(),
        )

        arrived = [self._sent(rows, traffic), self._sent(weights, traffic)]
        arrived.append(local_experts.repeat_interleave(arriving, output_size=sum(traffic.gathered)))
        rows, weights, experts = (_resized(each, max(len(each), _FEWEST_ROWS)) for each in arrived)
        for tensor in (rows, weights, experts):
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return rows, weights, experts, traffic

    def _sent(self, rows: Tensor, traffic: Traffic) -> Any:
        rows = tensor_parallel.all_to_all(self.ep, _resized(rows, sum(traffic.sent)), traffic.received, traffic.sent)
        if self.tp.size() == 1:
            return rows
        gather = tensor_parallel.gather_from_sequence_parallel_region
        return gather(rows, group=self.tp, output_split_sizes=traffic.gathered)

    @torch.compiler.disable
    def back(self, rows: Tensor, traffic: Traffic, sum_type: torch.dtype) -> Tensor:
        """Each tp rank has a part of every row's result, and those are added in `sum_type`."""
        rows = _resized(rows, sum(traffic.gathered))
        if self.tp.size() > 1:
            reduce = tensor_parallel.reduce_scatter_to_sequence_parallel_region
            rows = reduce(rows.to(sum_type), group=self.tp, input_split_sizes=traffic.gathered).to(rows.dtype)
        return _resized(tensor_parallel.all_to_all(self.ep, rows, traffic.sent, traffic.received), traffic.room)


def _resized(rows: Tensor, count: int) -> Tensor:
    """Cut short, or filled up with zeros."""
    if len(rows) == count:
        return rows
    return F.pad(rows, (0, 0) * (rows.dim() - 1) + (0, count - len(rows)))
