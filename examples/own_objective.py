"""A new objective in one file: the focal loss (Lin et al., 2017), which gives less weight to easy tokens.

    python examples/own_objective.py
    torchrun --nproc_per_node 2 examples/own_objective.py

It trains the model of laptop.yaml, on what `pretrain-engine demo` leaves in runs/demo. In any other recipe, write

    objective:
      examples/own_objective.py:FocalLoss: {gamma: 2}
"""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from pretrain_engine import Objective, PretrainEngine, Problem
from pretrain_engine.providers import get_batch


class FocalLoss(Objective):
    def __init__(self, gamma: float = 1.0) -> None:
        self.gamma = gamma

    def problems(self, keywords: Mapping[str, Any]) -> Iterator[Problem]:
        """These are reported with the run's other mistakes, before anything starts."""
        if self.gamma < 1:
            cause = f"FocalLoss has gamma={self.gamma}, with which a certain token's gradient is not defined."
            yield Problem(cause, "Give 1 or more.")

    def forward_step(self, data_iterator: Any, model: Any) -> tuple[Any, Callable[..., Any]]:
        batch = get_batch(data_iterator)
        # On the last pipeline stage, this is each token's cross-entropy. Only there is `loss_function` called.
        output = model(batch["tokens"], batch["position_ids"], batch["attention_mask"], labels=batch["labels"])

        def loss_function(cross_entropies: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, dict[str, Any]]:
            mask = batch["loss_mask"]
            probabilities = torch.exp(-cross_entropies)
            total = ((1 - probabilities) ** self.gamma * cross_entropies * mask).sum()
            # Sums and their count give the mean over the step's tokens, however the layout deals those out.
            count = mask.sum()
            report = {"cross_entropy": ((cross_entropies.detach() * mask).sum(), count)}
            return total, count, report

        return output, loss_function

    def log_line(self, record: Mapping[str, Any]) -> str:
        return f"cross-entropy {record['cross_entropy']:.4f}"


if __name__ == "__main__":
    recipe = Path(__file__).with_name("laptop.yaml")
    PretrainEngine.from_yaml(recipe, objective=FocalLoss(gamma=2), save="runs/focal").run()
