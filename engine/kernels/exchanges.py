"""Megatron's exchanges between ranks, in a form that a compiled layer can hold. All go along the first axis."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch
from megatron.core import parallel_state, tensor_parallel
from torch.compiler import is_compiling

from pretrain_engine.kernels.opaque import opaque

_GROUPS: dict[str, Callable[[], Any]] = {
    "tp": parallel_state.get_tensor_model_parallel_group,
    "cp": parallel_state.get_context_parallel_group,
    "tp and cp": parallel_state.get_tensor_and_context_parallel_group,
    "dp": parallel_state.get_data_parallel_group,
}
_EXCHANGES: dict[str, Callable[[torch.Tensor, Any], torch.Tensor]] = {
    "copy": lambda x, group: tensor_parallel.copy_to_tensor_model_parallel_region(x, group=group),
    "all-reduce": lambda x, group: tensor_parallel.reduce_from_tensor_model_parallel_region(x, group=group),
    "all-gather": lambda x, group: tensor_parallel.gather_from_sequence_parallel_region(x, group=group),
    "reduce-scatter": lambda x, group: tensor_parallel.reduce_scatter_to_sequence_parallel_region(x, group=group),
    "all-to-all": lambda x, group: tensor_parallel.all_to_all(group, x),
}
_IN_THE_BACKWARD_PASS = {
    "copy": "all-reduce",
    "all-reduce": "copy",
    "all-gather": "reduce-scatter",
    "reduce-scatter": "all-gather",
    "all-to-all": "all-to-all",
}


def process_group(name: str) -> Any:
    return _GROUPS[name]()


@dataclass(frozen=True)
class Group:
    """One of Megatron's process groups. A compiled graph knows it by its name, so a later run can use that graph."""

    name: str
    size: int
    rank: int

    @classmethod
    def named(cls, name: str) -> Self:
        group = process_group(name)
        return cls(name, group.size(), group.rank())

    def copy(self, x: torch.Tensor) -> torch.Tensor:
        """For a tensor that all ranks have, and of whose gradient each computes a part."""
        return self._exchange("copy", x)

    def all_reduce(self, x: torch.Tensor) -> torch.Tensor:
        """The sum, which may overwrite `x`. Its gradient must be the same on all ranks."""
        return self._exchange("all-reduce", x)

    def all_gather(self, x: torch.Tensor) -> torch.Tensor:
        return self._exchange("all-gather", x)

    def reduce_scatter(self, x: torch.Tensor) -> torch.Tensor:
        return self._exchange("reduce-scatter", x)

    def all_to_all(self, x: torch.Tensor) -> torch.Tensor:
        return self._exchange("all-to-all", x)

    def _exchange(self, kind: str, x: torch.Tensor) -> torch.Tensor:
        if self.size == 1:
            return x
        if is_compiling():
            result: torch.Tensor = _Exchange.apply(x, kind, self.name, self.size)
            return result
        return _EXCHANGES[kind](x.contiguous(), process_group(self.name))


def _exchanged_shape(x: torch.Tensor, kind: str, group_name: str, ranks: int) -> torch.Tensor:
    rows = {"all-gather": len(x) * ranks, "reduce-scatter": len(x) // ranks}.get(kind, len(x))
    return x.new_empty(rows, *x.shape[1:])


@opaque(_exchanged_shape)
def _exchanged(x: torch.Tensor, kind: str, group_name: str, ranks: int) -> torch.Tensor:
    x = x.detach()
    if kind == "all-reduce":  # it works in place
        x = x.clone(memory_format=torch.contiguous_format)
    return _EXCHANGES[kind](x.contiguous(), process_group(group_name))


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, kind: str, group_name: str, ranks: int) -> torch.Tensor:
        ctx.reverse = (_IN_THE_BACKWARD_PASS[kind], group_name, ranks)
        if kind == "copy":
            return x.clone()  # the compiler removes it
        return _exchanged(x, kind, group_name, ranks)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        kind, group_name, ranks = ctx.reverse
        if kind != "copy":
            gradient = _exchanged(gradient, kind, group_name, ranks)
        return gradient, None, None, None
