"""Looks inside Megatron's optimizer wrappers, whichever kind the layout made."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core.optimizer import DistributedOptimizer

from pretrain_engine.runtime.megatron_compat import optimizers


@dataclass(frozen=True)
class Owned:
    """The piece of a parameter that this rank's optimizer updates."""

    parameter: torch.nn.Parameter
    master: torch.Tensor  # in FP32; the key of the inner optimizer's state
    span: slice  # of the flattened parameter
    inner: torch.optim.Optimizer
    replica: int | None = None  # of a distributed optimizer: which of its copies this is

    def is_original(self, entry: Any) -> bool:
        """True on one of the ranks that hold these same numbers. `entry` is the parameter's, for checkpoints."""
        return not any(self.copy_of(entry))

    def copy_of(self, entry: Any) -> tuple[int, ...]:
        """The same on the ranks whose pieces together make one copy of the whole tensor."""
        if isinstance(entry.replica_id, tuple):
            copies = entry.replica_id
        else:
            copies = (entry.replica_id,)
        return tuple(map(int, copies if self.replica is None else (*copies[:-1], self.replica)))


def loss_scalers(optimizer: Any) -> list[Any]:
    return [part.grad_scaler for part in parts(optimizer) if getattr(part, "grad_scaler", None)]


def parts(optimizer: Any) -> list[Any]:
    """The wrappers that hold parameters: one, or two where experts have groups of their own."""
    chained = getattr(optimizer, "chained_optimizers", [optimizer])
    return [part for part in chained if not part.is_stub_optimizer]


def owned_pieces(optimizer: Any, models: list[torch.nn.Module]) -> Iterator[Owned]:
    for part in parts(optimizer):
        groups = part.optimizer.param_groups
        if isinstance(part, DistributedOptimizer):
            for parameter, (group, place) in part.model_param_group_index_map.items():
                master = groups[group]["params"][place]
                span = optimizers.owned_span(part, parameter)
                yield Owned(parameter, master, span, part.optimizer, part.distributed_optimizer_instance_id)
            continue
        masters = {master for group in groups for master in group["params"]}
        for parameter in (parameter for model in models for parameter in model.parameters()):
            master = getattr(parameter, "main_param", parameter)
            if master in masters:
                yield Owned(parameter, master, slice(0, parameter.numel()), part.optimizer)
