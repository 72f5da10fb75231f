"""Sorts a torch optimizer's state into what has a parameter's shape, and the rest.

A checkpoint stores the first as it does the weights, so that any layout can read it. It stores the rest as it is.
"""

import copy
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

type Rest = dict[str, dict[Any, Any]]  # `state`: of one tensor. `group`: what steps have changed in its group

_RESERVED = ("param", "fp32_param")  # what checkpoints call the master weights
_NOT_STATE = ("params", "param_names", "lr", "weight_decay")  # the schedule sets the last two


class StateView:
    """Make it before the optimizer's first step, when its groups hold only settings."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self.optimizer = optimizer
        self._group_of = {master: group for group in optimizer.param_groups for master in group["params"]}
        self._settings = {id(group): copy.deepcopy(_entries(group)) for group in optimizer.param_groups}

    def shaped_kinds(self, master: torch.Tensor) -> list[str]:
        """The names of its state's tensors that have its shape. There are none until a step succeeds."""
        kinds = self._with_its_shape(master)
        if master.numel() == 1:  # a step count then has that shape too, so go by the larger tensors
            larger = [other for other in self._group_of if other.numel() > 1]
            of_larger = {kind for other in larger for kind in self._with_its_shape(other)}
            kinds = [kind for kind in kinds if kind in of_larger or (not larger and kind != "step")]
        return kinds

    def _with_its_shape(self, master: torch.Tensor) -> list[str]:
        return [
            kind
            for kind, value in self.optimizer.state.get(master, {}).items()
            if torch.is_tensor(value) and value.shape == master.shape and _can_be_in_a_key(kind)
        ]

    def rest(self, master: torch.Tensor) -> Rest:
        """A copy on the host. A group's settings are left out, so that a resumed run may change them."""
        shaped = self.shaped_kinds(master)
        state = {kind: value for kind, value in self.optimizer.state.get(master, {}).items() if kind not in shaped}
        group = self._group_of[master]
        settings = self._settings[id(group)]
        changed = {key: value for key, value in _entries(group).items() if _has_changed(key, value, settings)}
        rest: Rest = tree_map_only(torch.Tensor, _host_copy, {"state": state, "group": changed})
        return rest

    def restore_rest(self, master: torch.Tensor, rest: Rest) -> None:
        group = self._group_of[master]
        restored = tree_map_only(torch.Tensor, lambda tensor: tensor.to(master.device, copy=True), rest)
        counts_on_the_host = not (group.get("fused") or group.get("capturable"))  # as torch's own loading has it
        if counts_on_the_host and torch.is_tensor(restored["state"].get("step")):
            restored["state"]["step"] = restored["state"]["step"].cpu()
        if restored["state"]:
            self.optimizer.state[master].update(restored["state"])
        group.update(restored["group"])


def unshaped_tensors(rest: Rest) -> list[str]:
    """The kinds that are more than single numbers, and therefore belong to one way of splitting the parameter."""
    entries = rest["state"] | rest["group"]
    return [str(kind) for kind, value in entries.items() if any(map(_has_several_numbers, tree_leaves(value)))]


def _has_several_numbers(value: Any) -> bool:
    return torch.is_tensor(value) and value.numel() > 1


def _can_be_in_a_key(kind: object) -> bool:
    return isinstance(kind, str) and kind.isidentifier() and kind not in _RESERVED


def _entries(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in _NOT_STATE}


def _has_changed(key: str, value: Any, settings: dict[str, Any]) -> bool:
    if key not in settings:
        return True
    before = tree_leaves(settings[key])
    now = tree_leaves(value)
    return len(before) != len(now) or not all(map(_is_equal, before, now))


def _is_equal(one: Any, other: Any) -> bool:
    if torch.is_tensor(one) or torch.is_tensor(other):
        return torch.is_tensor(one) and torch.is_tensor(other) and torch.equal(one, other)
    return bool(one == other) or callable(one)  # a copy of a callable object is never equal to it


def _host_copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to("cpu", copy=True)
