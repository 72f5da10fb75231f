"""Holds what a replay has computed against an eager pass on the same batches."""

from collections.abc import Iterator

import torch

type Results = dict[str, torch.Tensor]  # by a name for the log

# A prime, so that a fold does not add up a matrix's columns, whose sums are zero in the output layer's gradient.
_FOLD = 1021
_LOSS_TOLERANCE = 1e-4
_SMALL = 1e-3  # of the largest gradient. One that is zero but for rounding differs by any factor


def folded(gradient: torch.Tensor) -> torch.Tensor:
    """Sums of every 1021st number. Two gradients differ by about as much as their folds, which need no memory."""
    flat = gradient.reshape(-1)
    whole = len(flat) - len(flat) % _FOLD
    sums = flat[:whole].view(-1, _FOLD).sum(0, dtype=torch.float32)
    sums[: len(flat) - whole] += flat[whole:]
    return sums


def are_finite(results: Results) -> bool:
    return all(bool(value.isfinite().all()) for value in results.values())


def differences(
    replayed: Results, eager: Results, tolerance: float = _LOSS_TOLERANCE, *, excuses_small_ones: bool = False
) -> Iterator[str]:
    """A clause for each result that differs by more than that share of its size."""
    sizes = {name: float(value.double().nan_to_num(0, 0, 0).norm()) for name, value in eager.items()}
    floor = _SMALL * max(sizes.values(), default=0) if excuses_small_ones else 0
    for name, expected in eager.items():
        found = replayed.get(name)
        if found is None or found.shape != expected.shape:
            yield f"its replay lacks {name}"
            continue
        is_same = (found == expected) | (found.isnan() & expected.isnan())
        difference = float(torch.where(is_same, 0, found.double() - expected.double()).norm())
        if not difference <= tolerance * max(sizes[name], floor):
            yield f"its replay differs from an eager pass in {name}, by {difference:.2g} of {sizes[name]:.2g}"
