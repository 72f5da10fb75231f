"""Users' providers, and calling them whichever of Megatron's signatures they have."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Providers:
    datasets: Callable[..., Any]
    model: Callable[..., Any]
    forward_step: Callable[..., Any]

    @property
    def has_own_forward_step(self) -> bool:
        return not getattr(self.forward_step, "__module__", "").startswith("pretrain_engine.")

    @property
    def has_the_plain_forward_step(self) -> bool:
        """Next-token prediction's itself. A wrapper may bear its name, but has other globals."""
        module = getattr(self.forward_step, "__globals__", {}).get("__name__")
        return module == "pretrain_engine.providers.forward_step"


def accepts(function: Callable[..., Any], name: str) -> bool:
    parameters = inspect.signature(function).parameters
    return name in parameters or any(each.kind is each.VAR_KEYWORD for each in parameters.values())


def call(function: Callable[..., Any], *arguments: Any, **offered: Any) -> Any:
    """Calls the function with the arguments, and with those of the offered keywords that it takes."""
    return function(*arguments, **{name: value for name, value in offered.items() if accepts(function, name)})
