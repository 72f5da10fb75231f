"""Puts the run's optimizer inside Megatron's wrappers, which keep master weights, clip and exchange gradients."""

from typing import Any

import torch

from pretrain_engine.config.keywords import Settings
from pretrain_engine.optim.base import Setup
from pretrain_engine.optim.choice import optimizer_of
from pretrain_engine.optim.groups import ParamGroups
from pretrain_engine.runtime.megatron_compat import optimizers
from pretrain_engine.runtime.optimizer_parts import owned_pieces, parts
from pretrain_engine.runtime.parameter_names import parameter_names


def mark_groups(model: Any, s: Settings) -> None:
    """Call it before DDP wraps the model, which gives a frozen parameter no gradient buffer."""
    param_groups = ParamGroups.of(s)
    if not param_groups.groups:
        return
    for parameter, name in parameter_names(model).items():
        group = param_groups.group_of(name)
        if group and group.frozen:
            parameter.requires_grad_(False)
        elif group:
            optimizers.mark(parameter, param_groups.groups.index(group))


def install(optimizer: Any, models: list[torch.nn.Module], s: Settings) -> None:
    """`optimizer` is Megatron's, which has been made under `optimizers.separate_groups`."""
    if s.param_groups:
        _schedule_the_groups(optimizer, ParamGroups.of(s))
    kind = optimizer_of(s)
    names = {parameter: name for model in models for parameter, name in parameter_names(model).items()}
    for part in parts(optimizer):
        pieces = list(owned_pieces(part, models))
        parameters = {piece.master: piece.parameter for piece in pieces}
        master_names = {master: names[parameter] for master, parameter in parameters.items()}
        optimizers.replace_inner(part, kind.build(Setup(s, part.optimizer, models, master_names, parameters, pieces)))


def _schedule_the_groups(optimizer: Any, param_groups: ParamGroups) -> None:
    for part in parts(optimizer):
        for torch_group in part.optimizer.param_groups:
            number = torch_group.pop(optimizers.GROUP_NUMBER, None)
            if number is None:
                continue
            group = param_groups.groups[number]
            if group.lr_mult != 1:
                torch_group |= {"lr_mult": group.lr_mult, "default_config": False}  # the log shows a default group's
            if group.weight_decay is not None:
                torch_group |= {"start_wd": group.weight_decay, "end_wd": group.weight_decay, "wd_mult": 1.0}
