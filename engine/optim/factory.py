"""A user's own optimizer: a function that gets torch's parameter groups, and returns a `torch.optim.Optimizer`."""

from dataclasses import dataclass
from typing import Any

from pretrain_engine.config.errors import ConfigError, Problem
from pretrain_engine.config.keywords import Settings
from pretrain_engine.models.spec import ModelSpec
from pretrain_engine.optim.base import Groups, OptimizerKind, Setup

# What Megatron's schedule and wrappers read in a group. The stand-in's own settings, such as `betas`, are left out.
_MEGATRONS_KEYS = """
    lr weight_decay max_lr min_lr start_wd end_wd lr_mult wd_mult default_config is_expert_parallel is_decoupled_lr
    is_dsa_indexer
""".split()
_USAGE = "Give a function that takes the parameter groups, and returns a torch.optim.Optimizer over all of them."


@dataclass(frozen=True, kw_only=True)
class Factory(OptimizerKind):
    can_be_sharded = True  # if it passes its trial: see `trial.py`

    def state_bytes(self, s: Settings, model: ModelSpec) -> float:
        """Only calling it would tell, so a plan takes AdamW's."""
        return 8

    def build(self, setup: Setup) -> Any:
        groups = []
        for group in setup.stand_in.param_groups:
            if group["params"]:  # Megatron gives every rank the same groups, also where it holds none of one
                names = [setup.names[master] for master in group["params"]]
                settings = {key: group[key] for key in _MEGATRONS_KEYS if key in group}
                groups.append(settings | {"params": list(group["params"]), "param_names": names})
        return call_factory(setup.settings, groups) if groups else setup.stand_in


def refusal(s: Settings, cause: str, fix: str) -> ConfigError:
    return ConfigError(Problem(f"optimizer={s.optimizer!r} {cause}.", fix, keywords=["optimizer"]))


def call_factory(s: Settings, groups: Groups) -> Any:
    """The user's optimizer, with Megatron's keys in each group. It may have split the groups that it was given."""
    import torch

    factory = s.function("optimizer")
    try:
        optimizer = factory([group | {"params": list(group["params"])} for group in groups])
    except Exception as error:  # whatever the user's code raises
        raise refusal(s, f"fails when it is called ({type(error).__name__}: {error})", _USAGE) from error
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise refusal(s, f"returned {type(optimizer).__name__}", _USAGE)

    given = {master: group for group in groups for master in group["params"]}
    taken = {master for group in optimizer.param_groups for master in group["params"]}
    if taken != given.keys():
        fix = "Give it exactly the groups' tensors. To leave weights untrained, freeze them with param_groups."
        raise refusal(s, "does not hold the parameters that it was given", fix)
    for group in optimizer.param_groups:
        if group["params"]:
            _keep_on_its_schedule(s, group, [given[master] for master in group["params"]])
    return optimizer


def _keep_on_its_schedule(s: Settings, group: dict[str, Any], sources: Groups) -> None:
    """`sources` are the groups that its tensors came in."""
    source = sources[0]
    if any(other is not source for other in sources):
        cause = "joins parameter groups, whose rates or weight decay differ"
        raise refusal(s, cause, "Keep the groups apart. You may split them.")
    for key in ("lr", "weight_decay"):
        was_set = key in group and group[key] != source[key]
        if was_set and "wd_mult" in group:  # else the group is a new one, and has the class's default
            cause = f"sets a group's {key}, which the run's schedule would overwrite at every step"
            raise refusal(s, cause, f"Use the keyword {key}, and param_groups for single groups.")
    group.update({key: source[key] for key in _MEGATRONS_KEYS if key in source})
