"""For an optimizer that is meant for matrices, and leaves embeddings, norms and biases to AdamW."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

# Updates a weight in place, from its `grad`. It also gets that weight's state, and its parameter group.
type Rule = Callable[[torch.Tensor, dict[str, Any], dict[str, Any]], None]


class BesideAdamW(torch.optim.AdamW):
    """AdamW for the tensors that have no rule of their own."""

    def __init__(self, groups: Any, rules: Mapping[torch.Tensor, Rule]) -> None:
        super().__init__(groups, fused=True)
        self._rules = rules

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        hidden_grads = {}
        for group in self.param_groups:
            for weight in group["params"]:
                if weight in self._rules and weight.grad is not None:
                    self._rules[weight](weight, self.state[weight], group)
                    hidden_grads[weight] = weight.grad
                    weight.grad = None  # AdamW passes over a weight without a gradient
        super().step()
        for weight, grad in hidden_grads.items():  # a callback may read them
            weight.grad = grad
