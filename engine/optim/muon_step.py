"""Muon's step. Momentum and weights stay where the layout has put them, and only the updates travel."""

from typing import Any

import torch

from pretrain_engine.optim.hidden_matrices import Box
from pretrain_engine.optim.matrix_exchange import MatrixExchange
from pretrain_engine.optim.newton_schulz import Orthogonalizer


class MuonBesideAdamW(torch.optim.AdamW):
    """AdamW updates the tensors of which the exchange has no box."""

    def __init__(
        self, groups: Any, exchange: MatrixExchange, orthogonalizer: Orthogonalizer, momentum: float, *, nesterov: bool
    ) -> None:
        super().__init__(groups, fused=True)
        self._exchange = exchange
        self._orthogonalizer = orthogonalizer
        self._momentum = momentum
        self._nesterov = nesterov
        self._masters = list(dict.fromkeys(box.master for box in exchange.boxes))

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        group_of = {master: group for group in self.param_groups for master in group["params"]}

        def update(box: Box, values: torch.Tensor) -> None:
            group = group_of[box.master]
            weights = box.master.view(-1)[box.span]
            weights.mul_(1 - group["lr"] * group["weight_decay"])
            weights.add_(values, alpha=-group["lr"])

        self._exchange.transform(self._direction, self._orthogonalizer.in_place, update)

        grads = [master.grad for master in self._masters]
        for master in self._masters:
            master.grad = None  # AdamW passes over a weight without a gradient
        super().step()
        for master, grad in zip(self._masters, grads, strict=True):  # a callback may read them
            master.grad = grad

    def _direction(self, box: Box, values: torch.Tensor) -> None:
        state = self.state[box.master]
        if "exp_avg" not in state:
            state["exp_avg"] = torch.zeros_like(box.master)
        assert box.master.grad is not None  # Megatron gives every trained weight one
        grad = box.master.grad.view(-1)[box.span]
        momentum = state["exp_avg"].view(-1)[box.span].lerp_(grad, 1 - self._momentum)
        values.copy_(grad.lerp(momentum, self._momentum) if self._nesterov else momentum)
