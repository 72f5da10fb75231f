"""Muon's step. Momentum and weights stay where the layout has put them, and only the updates travel."""

from collections import defaultdict
from typing import Any

import torch

from pretrain_engine.optim.hidden_matrices import Box
from pretrain_engine.optim.matrix_exchange import MatrixExchange, Spans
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
        self._group_numbers = {
            master: number for number, group in enumerate(self.param_groups) for master in group["params"]
        }

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        self._exchange.transform(self._directions, self._orthogonalizer.in_place, self._descend)

        grads = [master.grad for master in self._masters]
        for master in self._masters:
            master.grad = None  # AdamW passes over a weight without a gradient
        self._step_the_rest()
        for master, grad in zip(self._masters, grads, strict=True):  # a callback may read them
            master.grad = grad

    def _momentum_of(self, box: Box) -> torch.Tensor:
        state = self.state[box.master]
        if "exp_avg" not in state:
            state["exp_avg"] = torch.zeros_like(box.master)
        momentum: torch.Tensor = state["exp_avg"].view(-1)[box.span]
        return momentum

    def _directions(self, boxes: Spans, directions: torch.Tensor) -> None:
        for box, span in boxes:
            assert box.master.grad is not None  # Megatron gives every trained weight one
            grad = box.master.grad.view(-1)[box.span]
            momentum = self._momentum_of(box).lerp_(grad, 1 - self._momentum)
            directions[span] = grad.lerp(momentum, self._momentum) if self._nesterov else momentum

    def _descend(self, boxes: Spans, updates: torch.Tensor) -> None:
        for group, its_boxes in self._by_group(boxes):
            for box, span in its_boxes:
                weights = box.master.view(-1)[box.span]
                weights.mul_(1 - group["lr"] * group["weight_decay"])
                weights.add_(updates[span], alpha=-group["lr"])

    def _by_group(self, boxes: Spans) -> list[tuple[dict[str, Any], Spans]]:
        by_number = defaultdict(list)
        for box, span in boxes:
            by_number[self._group_numbers[box.master]].append((box, span))
        return [(self.param_groups[number], its_boxes) for number, its_boxes in by_number.items()]

    def _step_the_rest(self) -> None:
        super().step()
