"""What the engine needs of Megatron's optimizer wrappers, beyond their public methods."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from megatron.core.optimizer import DistributedOptimizer
from megatron.core.optimizer.optimizer_config import ParamKey, ParamPredicate
from megatron.training import training

GROUP_NUMBER = "param_group_number"  # a marked parameter's attribute, and the key in its torch group


def mark(parameter: torch.Tensor, number: int) -> None:
    vars(parameter)[GROUP_NUMBER] = number


def _is_marked(number: int, parameter: torch.Tensor) -> bool:
    return getattr(parameter, GROUP_NUMBER, None) == number


@contextmanager
def separate_groups(count: int) -> Iterator[None]:
    """Inside, Megatron's optimizer keeps parameters with different marks in different groups.

    Its set-up takes no overrides from outside. And it refuses one that differs from its own, such as a weight decay
    for a norm, so ours carry only the number.
    """
    standard_overrides = training.get_standard_config_overrides

    def with_ours(config: Any) -> dict[Any, Any]:
        overrides: dict[Any, Any] = standard_overrides(config)
        for number in range(count):
            predicate = ParamPredicate(f"{GROUP_NUMBER} {number}", partial(_is_marked, number))
            overrides[ParamKey(predicate=predicate)] = {GROUP_NUMBER: number}
        return overrides

    with patch.object(training, "get_standard_config_overrides", with_ours):
        yield


def replace_inner(part: Any, inner: torch.optim.Optimizer) -> None:
    """The new optimizer holds the same master weights, perhaps in other groups."""
    if isinstance(part, DistributedOptimizer):
        places = {
            master: (group_number, place)
            for group_number, group in enumerate(inner.param_groups)
            for place, master in enumerate(group["params"])
        }
        old_groups = part.optimizer.param_groups
        part.model_param_group_index_map = {
            parameter: places[old_groups[group_number]["params"][place]]
            for parameter, (group_number, place) in part.model_param_group_index_map.items()
        }
    part.optimizer = inner


def owned_span(part: Any, parameter: torch.Tensor) -> slice:
    """Of the flattened parameter, what this rank's distributed optimizer updates."""
    span = part._get_model_param_range_map(parameter)["param"]
    return slice(span.start, span.end)


def copy_masters_to_weights(part: Any) -> None:
    part._copy_main_params_to_model_params()
