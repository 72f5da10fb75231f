"""Turns a stack of momenta into Muon's updates: each part of each matrix gets singular values near 1, and a size."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import cycle, islice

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
# Rounding gives the Gram matrix negative eigenvalues, which each step makes larger. So it is computed anew after so
# many steps.
_GRAM_RUNS = (2, 3)
# Where the long side is r times the short, five plain steps cost 10 r + 5 small products, and those runs 4 r + 14.
_GRAM_PAYS = 1.5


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
            counts = [len(part) for part in parts]
            # A normalised matrix needs none of BF16's range, and the Gram form needs FP16's three further bits.
            dtype = torch.float16 if parts[0].dtype == torch.bfloat16 else parts[0].dtype
            batch = parts[0].new_empty(sum(counts), *shape, dtype=dtype)
            for part, normalized in zip(parts, batch.split(counts), strict=True):
                norms = torch.linalg.vector_norm(part, dim=(1, 2, 3), keepdim=True, dtype=torch.float32)
                torch.div(part, norms.clamp_(min=1e-7), out=normalized.view(part.shape))
            for part, update in zip(parts, self._iterated(batch).split(counts), strict=True):
                torch.mul(update.view(part.shape), self._scale(*shape), out=part)

    def _iterated(self, x: torch.Tensor) -> torch.Tensor:
        """[count, rows, columns], each with a norm of 1.

        A step multiplies x by a polynomial of its Gram matrix, which is that of its shorter side. In the Gram form,
        the steps of a run update that small matrix, and x is multiplied by all their factors at the run's end.
        """
        is_tall = x.size(1) > x.size(2)
        for run in self._runs(x):
            gram = x.mT @ x if is_tall else x @ x.mT
            factors = None
            for number, (a, b, c) in enumerate(run, 1):
                factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
                factor.diagonal(dim1=1, dim2=2).add_(a)
                factors = factor if factors is None else factor @ factors
                if number < len(run):
                    gram = factor @ gram @ factor.mT
            assert factors is not None
            x = x @ factors.mT if is_tall else factors @ x
        return x

    def _runs(self, x: torch.Tensor) -> Iterator[list[tuple[float, float, float]]]:
        """The steps' coefficients. Runs of one step are the plain iteration, which in FP32 is the more accurate."""
        short, long = sorted(x.shape[1:])
        takes_the_gram_form = x.dtype == torch.float16 and long > _GRAM_PAYS * short
        lengths = cycle(_GRAM_RUNS if takes_the_gram_form else [1])
        coefficients = islice(cycle(_COEFFICIENTS[self.coefficient_type]), self.steps)
        while run := list(islice(coefficients, next(lengths))):
            yield run

    def _scale(self, rows: int, columns: int) -> float:
        squared = {
            "spectral": max(rows, columns),
            "unit_rms_norm": rows / columns,
            "shape_scaling": max(1, rows / columns),
        }
        return self.extra_scale * math.sqrt(squared[self.scale_mode])
