"""Muon for the layers' matrices, and AdamW for the rest.

torch's own `Muon` takes no stacks of experts, and always computes in BF16, which most CPUs do very slowly
and which would make an FP32 run depend on its layout. The tests hold this one against it.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from pretrain_engine.config import value_types
from pretrain_engine.config.keywords import Settings, keyword
from pretrain_engine.config.table import conditions
from pretrain_engine.config.table.rows import training
from pretrain_engine.models.spec import ModelSpec
from pretrain_engine.optim.base import OptimizerKind, Setup, register

_COEFFICIENTS = (3.4445, -4.7750, 2.0315)  # of the Newton-Schulz iteration, as in torch's
_ITERATIONS = 5
_ADAMW_RMS = 0.2  # updates get AdamW's usual size, so that its rates and weight decay carry over
_NOT_HIDDEN = ("embedding", "output_layer", "router")
_ROWS = {"muon_momentum": training(0.5, when=conditions.setting("optimizer", "muon", is_required=True))}


@register
@dataclass(frozen=True, kw_only=True)
class Muon(OptimizerKind):
    muon_momentum: value_types.Probability | None = keyword(None, "Muon's momentum. Unset means 0.95.", arg=False)

    name = "muon"
    rows = _ROWS
    reads_adam_flags = True
    needs_whole_matrices = True

    def state_bytes(self, s: Settings, model: ModelSpec) -> float:
        """One moment for all, and AdamW's second one for the vocabulary's tables."""
        return 4 * (1 + model.vocabulary.parameters / model.parameters)

    def build(self, setup: Setup) -> Any:
        import torch

        from pretrain_engine.optim.beside_adamw import BesideAdamW

        momentum = 0.95 if self.muon_momentum is None else self.muon_momentum
        is_16_bit_on_gpu = any(each.is_cuda and each.element_size() == 2 for each in setup.parameters.values())
        dtype = torch.bfloat16 if is_16_bit_on_gpu else torch.float32
        rules = {
            master: partial(update, shape=shape, momentum=momentum, dtype=dtype) for master, shape in _matrices(setup)
        }
        return BesideAdamW(setup.fused_groups(), rules)


def _matrices(setup: Setup) -> Iterator[tuple[Any, tuple[int, int, int]]]:
    """The masters that Muon updates, each with its view as [count, rows, columns].

    Each expert's is a matrix of its own, and so is each half of a gated layer's.
    """
    import torch

    modules = [module for model in setup.models for module in model.modules()]
    tables = {module.weight for module in modules if isinstance(module, torch.nn.Embedding)}
    is_gated = setup.models[0].config.gated_linear_unit
    for master, weight in setup.parameters.items():
        name = setup.names[master]
        is_matrix = weight.dim() == 2 or (weight.dim() == 3 and ".experts." in name)
        is_hidden = weight not in tables and not any(word in name for word in _NOT_HIDDEN)
        if is_matrix and is_hidden and min(weight.shape[-2:]) > 1:
            halves = 2 if is_gated and "linear_fc1" in name else 1
            yield master, (-1, weight.size(-2) // halves, weight.size(-1))


def update(
    weight: Any, state: dict[str, Any], group: dict[str, Any], *, shape: tuple[int, ...], momentum: float, dtype: Any
) -> None:
    if "exp_avg" not in state:
        state["exp_avg"] = weight.new_zeros(weight.shape)
    state["exp_avg"].lerp_(weight.grad, 1 - momentum)
    nesterov = weight.grad.lerp(state["exp_avg"], momentum)
    direction = orthogonalized(nesterov.view(shape).to(dtype))
    matrices = weight.view(shape)
    matrices.mul_(1 - group["lr"] * group["weight_decay"])
    matrices.add_(direction, alpha=-group["lr"] * _ADAMW_RMS * math.sqrt(max(shape[1:])))


def orthogonalized(matrices: Any) -> Any:
    """[count, rows, columns], with all singular values brought near 1."""
    import torch

    is_tall = matrices.size(1) > matrices.size(2)
    x = matrices.mT if is_tall else matrices  # so that the Gram matrix is the smaller one
    x = x / torch.linalg.matrix_norm(x, keepdim=True).clamp(min=1e-7)
    a, b, c = _COEFFICIENTS
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if is_tall else x
