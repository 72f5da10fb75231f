"""A new optimizer in one file: AdEMAMix (Pagliardini et al., 2024), which adds a slow momentum to AdamW's fast one.

    python examples/own_optimizer.py
    torchrun --nproc_per_node 2 examples/own_optimizer.py

It trains the model of laptop.yaml, on what `pretrain-engine demo` leaves in runs/demo. In any other recipe, write
`optimizer: examples/own_optimizer.py:AdEMAMix`.
"""

from pathlib import Path
from typing import Any

import torch

from pretrain_engine import PretrainEngine


class AdEMAMix(torch.optim.Optimizer):
    """It updates each number by itself, so it runs on every layout. It leaves out the paper's warm-up of `alpha`."""

    def __init__(
        self,
        groups: list[dict[str, Any]],
        betas: tuple[float, float, float] = (0.9, 0.999, 0.999),
        alpha: float = 2.0,  # the slow momentum's weight
        eps: float = 1e-8,
    ) -> None:
        # Each group comes with `lr` and `weight_decay`, which the run's schedule sets anew at every step.
        super().__init__(groups, {"betas": betas, "alpha": alpha, "eps": eps})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    self._update(weight, weight.grad, group)

    def _update(self, weight: torch.Tensor, grad: torch.Tensor, group: dict[str, Any]) -> None:
        # A checkpoint keeps whatever is in `self.state`.
        state = self.state[weight]
        if not state:
            state["step"] = 0
            for name in ("fast", "slow", "square"):
                state[name] = torch.zeros_like(weight)
        state["step"] += 1

        fast_beta, square_beta, slow_beta = group["betas"]
        state["fast"].lerp_(grad, 1 - fast_beta)
        state["slow"].lerp_(grad, 1 - slow_beta)
        state["square"].lerp_(grad.square(), 1 - square_beta)

        # Averages that start at zero are too small at first. The slow one is meant to come in slowly.
        fast = state["fast"] / (1 - fast_beta ** state["step"])
        square = state["square"] / (1 - square_beta ** state["step"])
        direction = (fast + group["alpha"] * state["slow"]) / (square.sqrt() + group["eps"])
        weight.mul_(1 - group["lr"] * group["weight_decay"])
        weight.sub_(direction, alpha=group["lr"])


if __name__ == "__main__":
    recipe = Path(__file__).with_name("laptop.yaml")
    PretrainEngine.from_yaml(recipe, optimizer=AdEMAMix, save="runs/ademamix").run()
