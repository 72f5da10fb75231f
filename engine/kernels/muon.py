"""Muon for the layers' matrices and AdamW for the rest, as one optimizer inside Megatron's wrappers.

torch's own `Muon` takes no stacks of experts, and always computes in BF16, which most CPUs do very slowly
and which would make an FP32 run depend on its layout. The tests hold this one against it.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch

from pretrain_engine.runtime.optimizer_parts import owned_pieces, parts
from pretrain_engine.runtime.shards import entries_by_tensor

_COEFFICIENTS, _STEPS = (3.4445, -4.7750, 2.0315), 5  # of the Newton-Schulz iteration, as in torch's
_ADAMW_RMS = 0.2  # updates get AdamW's usual size, so that its rates and weight decay carry over
_NOT_HIDDEN = ("embedding", "output_layer", "router")


def orthogonalized(matrices: torch.Tensor) -> torch.Tensor:
    """[count, rows, columns], with all singular values brought near 1."""
    is_tall = matrices.size(1) > matrices.size(2)
    x = matrices.mT if is_tall else matrices
    x = x / torch.linalg.matrix_norm(x, keepdim=True).clamp(min=1e-7)
    a, b, c = _COEFFICIENTS
    for _ in range(_STEPS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if is_tall else x


class Muon(torch.optim.AdamW):
    """`shapes` has the tensors that Muon updates, each with its view as [count, rows, columns]."""

    def __init__(self, groups: Any, shapes: dict[torch.Tensor, tuple[int, ...]], momentum: float, dtype: Any) -> None:
        super().__init__(groups, fused=True)
        self._shapes, self._momentum, self._dtype = shapes, momentum, dtype

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        set_aside = {}
        for group in self.param_groups:
            for weight in (each for each in group["params"] if each in self._shapes and each.grad is not None):
                self._update(weight, group["lr"], group["weight_decay"])
                set_aside[weight], weight.grad = weight.grad, None
        super().step()
        for weight, gradient in set_aside.items():
            weight.grad = gradient

    def _update(self, weight: Any, lr: float, weight_decay: float) -> None:
        state, shape = self.state[weight], self._shapes[weight]
        if "exp_avg" not in state:
            state["exp_avg"] = torch.zeros_like(weight)
        ahead = weight.grad.lerp(state["exp_avg"].lerp_(weight.grad, 1 - self._momentum), self._momentum)
        update = orthogonalized(ahead.view(shape).to(self._dtype))
        weight.view(shape).mul_(1 - lr * weight_decay).add_(update, alpha=-lr * _ADAMW_RMS * math.sqrt(max(shape[1:])))


def use_muon(optimizer: Any, models: list[Any], momentum: float) -> None:
    shapes = dict(_matrices(optimizer, models))
    is_16_bit_on_gpu = any(each.is_cuda and each.element_size() == 2 for model in models for each in model.parameters())
    for part in parts(optimizer):
        groups = [group | {"fused": True, "foreach": None} for group in part.optimizer.param_groups]
        part.optimizer = Muon(groups, shapes, momentum, torch.bfloat16 if is_16_bit_on_gpu else torch.float32)


def _matrices(optimizer: Any, models: list[Any]) -> Iterator[tuple[torch.Tensor, tuple[int, ...]]]:
    """Each expert's is a matrix of its own, and so is each half of a gated layer's."""
    entries = entries_by_tensor(models)
    tables = {each.weight for model in models for each in model.modules() if isinstance(each, torch.nn.Embedding)}
    for piece in owned_pieces(optimizer, models):
        weight, key = piece.parameter, entries[piece.parameter].key
        is_matrix = weight.dim() == 2 or (weight.dim() == 3 and ".experts." in key)
        if is_matrix and min(weight.shape[-2:]) > 1 and weight not in tables and not any(n in key for n in _NOT_HIDDEN):
            halves = 2 if "linear_fc1" in key and models[0].config.gated_linear_unit else 1
            yield piece.master, (-1, weight.size(-2) // halves, weight.size(-1))
