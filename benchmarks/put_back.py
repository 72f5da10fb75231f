"""Mended faults that can be put back, to show that the sweep finds them."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, cast
from unittest.mock import patch

from benchmarks.worlds import World
from pretrain_engine.kernels.attention import FusedAttention
from pretrain_engine.runtime.megatron_compat import routers


def _forking_under_sp() -> AbstractContextManager[Any]:
    forward = FusedAttention.forward

    def as_without_sp(attention: Any, *args: Any, **kwargs: Any) -> Any:
        with patch.object(attention.config, "sequence_parallel", False):
            return forward(attention, *args, **kwargs)

    return patch.object(FusedAttention, "forward", as_without_sp)


FAULTS: dict[str, Callable[[], AbstractContextManager[Any]]] = {
    "dropout": _forking_under_sp,
    "expert_bias": lambda: patch.object(routers, "unsummed_expert_biases"),
    "global_aux_loss": lambda: patch.object(routers, "global_loss_as_on_one_process"),
}


def _with_fault(name: str, function: Callable[..., Any], *args: Any) -> Any:
    with FAULTS[name]():
        return function(*args)


class _FaultyWorld:
    def __init__(self, fault: str, world: World) -> None:
        self._fault = fault
        self._world = world

    def run(self, function: Callable[..., Any], *args: Any, timeout: float = 180) -> list[Any]:
        return self._world.run(_with_fault, self._fault, function, *args, timeout=timeout)


def worlds_with(fault: str, worlds: Callable[[int], World]) -> Callable[[int], World]:
    return lambda size: cast(World, _FaultyWorld(fault, worlds(size)))
