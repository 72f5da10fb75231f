"""Tells whether a user's code has changed a model in a way that a graph, which runs no Python, would miss."""

from typing import Any

import torch
from torch.nn.modules import module as torch_modules

_PLAIN = (bool, int, float, str, type(None))
_CONTAINERS = ("_modules", "_parameters", "_buffers")
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


def description(models: list[Any]) -> list[Any]:
    """All that the passes' Python depends on: the modules, their hooks and attributes. No tensor's values."""
    modules = [module for model in models for module in model.modules()]
    configs = {id(module.config): module.config for module in modules if "config" in vars(module)}
    described: list[Any] = [_global_hooks()]
    for holder in (*modules, *configs.values()):
        attributes = getattr(holder, "__dict__", {})
        described += [type(holder), *(each if type(each) in _PLAIN else id(each) for each in attributes.values())]
    for module in modules:
        for name in (*_CONTAINERS, *_HOOKS):
            described += map(id, vars(module)[name].values())
    for model in models:
        described += [(each.requires_grad, _hooks_on(each)) for each in model.parameters()]
    return described


def has_foreign_hooks(models: list[Any]) -> bool:
    """Hooks on all modules, or on a parameter. The engine has none of either."""
    return bool(_global_hooks()) or any(_hooks_on(each) for model in models for each in model.parameters())


def addresses(models: list[Any]) -> list[int]:
    """A graph reads and writes the memory where the weights and the buffers lay at its capture."""
    return [tensor.data_ptr() for model in models for tensor in (*model.parameters(), *model.buffers())]


def _global_hooks() -> list[int]:
    return [key for name in _HOOKS for key in vars(torch_modules)[f"_global{name}"]]


def _hooks_on(parameter: torch.Tensor) -> list[int]:
    return [*(parameter._backward_hooks or ()), *(parameter._post_accumulate_grad_hooks or ())]
