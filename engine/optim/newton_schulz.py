"""Turns a stack of momenta into Muon's updates: each part of each matrix gets singular values near 1, and a size."""

import math
from collections import defaultdict
from dataclasses import dataclass

import torch

from pretrain_engine.optim.hidden_matrices import Form

_COEFFICIENTS = {
    "simple": [(3.4445, -4.7750, 2.0315)],  # Keller Jordan's, as in torch
    "quintic": [  # Jiacheng You's, as in Megatron
        (4.0848, -6.8946, 2.9270),
        (3.9505, -6.3029, 2.6377),
        (3.7418, -5.5913, 2.3037),
        (2.8769, -3.1427, 1.2046),
        (2.8366, -3.0525, 1.2012),
    ],
}


@dataclass(frozen=True)
class Orthogonalizer:
    coefficient_type: str
    steps: int
    scale_mode: str
    extra_scale: float

    def in_place(self, stacks: dict[Form, torch.Tensor]) -> None:
        """Parts of equal shape go through the iteration as one batch, whichever matrices they are of."""
        by_shape = defaultdict(list)
        for form, stack in stacks.items():
            for part in stack.view(-1, form.repeats, sum(form.parts), form.columns).split(list(form.parts), 2):
                by_shape[form.repeats * part.size(2), form.columns].append(part)
        for shape, parts in by_shape.items():
            flat = [part.reshape(-1, *shape) for part in parts]
            updates = self.orthogonalized(torch.cat(flat) if len(flat) > 1 else flat[0]).mul_(self._scale(*shape))
            for part, update in zip(parts, updates.split([len(each) for each in flat]), strict=True):
                part.copy_(update.unflatten(1, part.shape[1:3]))

    def orthogonalized(self, matrices: torch.Tensor) -> torch.Tensor:
        """[count, rows, columns]."""
        is_tall = matrices.size(1) > matrices.size(2)
        x = matrices.mT if is_tall else matrices  # so that the Gram matrix is the smaller one
        x = x / torch.linalg.matrix_norm(x, keepdim=True).clamp(min=1e-7)
        coefficients = _COEFFICIENTS[self.coefficient_type]
        for step in range(self.steps):
            a, b, c = coefficients[step % len(coefficients)]
            gram = x @ x.mT
            x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
        return x.mT if is_tall else x

    def _scale(self, rows: int, columns: int) -> float:
        squared = {
            "spectral": max(rows, columns),
            "unit_rms_norm": rows / columns,
            "shape_scaling": max(1, rows / columns),
        }
        return self.extra_scale * math.sqrt(squared[self.scale_mode])
