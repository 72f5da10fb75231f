"""Where a layout's recording differs from that of one process, and the likely cause."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch

from pretrain_engine.evaluation.recording import GRADIENTS, WEIGHTS, Recording
from pretrain_engine.runtime.norms import squared_norm

_NEGLIGIBLE = 1e-3  # of the whole gradient's norm. Some, such as that of the keys' bias, are rounding alone


@dataclass(frozen=True)
class Difference:
    name: str  # a parameter's key in checkpoints, or "loss"
    of: str  # "weights", "gradients" or "loss"
    gap: float | None  # as a share of one process's norm or loss; None where that is no number
    cause: str


def differences(alone: Recording, spread: Recording, limit: float, sizes: Mapping[str, int]) -> list[Difference]:
    """`sizes` are the layout's, such as {"tp": 2}. What only follows from an earlier difference is left out."""
    of_weights = list(_of_tensors(WEIGHTS, alone, spread, limit, sizes))
    if of_weights:
        return of_weights
    found = list(_of_tensors(GRADIENTS, alone, spread, limit, sizes))
    for step, (expected, loss) in enumerate(zip(alone.losses, spread.losses, strict=True), 1):
        gap = abs(loss - expected) / max(abs(expected), 1e-12)
        if step == 1 and not gap <= limit / 10:
            cause = (
                f"Step 1 gives {loss:.6g}, and on one process {expected:.6g}, so the forward pass differs. Look for "
                "code that takes a rank's share of the vocabulary, the sequence or the batch for the whole."
            )
            return [Difference("loss", "loss", _number(gap), cause), *found]
        if not found and not gap <= limit:
            cause = f"Step {step} gives {loss:.6g}, and on one process {expected:.6g}: the updates or the data differ."
            return [Difference("loss", "loss", _number(gap), cause)]
    return found


def _number(gap: float) -> float | None:
    return gap if math.isfinite(gap) else None


def _norm(tensor: torch.Tensor) -> float:
    return math.sqrt(squared_norm(tensor))


def _of_tensors(
    kind: str, alone: Recording, spread: Recording, limit: float, sizes: Mapping[str, int]
) -> Iterator[Difference]:
    expected_names = alone.names(kind)
    names = spread.names(kind)
    for name in sorted(set(expected_names) ^ set(names)):
        owner = "this layout" if name in names else "one process"
        yield Difference(name, kind, None, f"Only {owner} has it. Give it one checkpoint key on every layout.")
    floor = _NEGLIGIBLE * math.hypot(*(_norm(alone.copies(kind, name)[0]) for name in expected_names))
    for name in (name for name in expected_names if name in names):
        expected = alone.copies(kind, name)[0]
        copies = spread.copies(kind, name)
        if expected.shape[1:] != copies[0].shape[1:]:
            cause = f"Its shape is {list(copies[0].shape)}, and on one process {list(expected.shape)}. {_SHARD_IT}"
            yield Difference(name, kind, None, cause)
            continue
        if expected.dim():  # the vocabulary's padding follows tp
            rows = min(len(expected), len(copies[0]))
            expected = expected[:rows]
            copies = [copy[:rows] for copy in copies]
        scale = max(_norm(expected), floor, 1e-30)
        gap = float(torch.tensor([_norm(copy - expected) / scale for copy in copies]).max())
        if not gap <= limit:
            if kind == WEIGHTS:
                cause = _OTHER_WEIGHTS
            else:
                cause = _cause(expected, copies, limit * scale, sizes)
            yield Difference(name, kind, _number(gap), cause)


_SHARD_IT = "Say in its module's sharded_state_dict how it is split."
_OTHER_WEIGHTS = "It starts with other values. Only a draw by normal_ or uniform_ is made the same on every layout."


def _cause(expected: torch.Tensor, copies: list[torch.Tensor], allowed: float, sizes: Mapping[str, int]) -> str:
    mean = torch.stack(copies).mean(0)
    if any(_norm(copy - mean) > allowed for copy in copies):
        tp = sizes.get("tp", 1)
        if tp > 1 and _norm(mean * tp - expected) <= allowed * tp:
            return (
                "Each tp rank has a part of its gradient, and the parts are never summed over tp. "
                "Set `sum_gradients_across_tp_domain = True` on the parameter."
            )
        return "The ranks that hold it have different gradients, so their copies drift apart. Sum it over them."
    for axis, size in sizes.items():
        if size > 1 and _norm(mean / size - expected) <= allowed:
            return f"Its gradient is {size} times too large. It is summed over {axis}, where each rank has the whole."
        if size > 1 and _norm(mean * size - expected) <= allowed:
            return f"Its gradient is {size} times too small. It is divided by {axis}, or is one rank's part alone."
    return (
        "Its gradient differs by no simple factor. The cause lies between it and the loss: look at the differing "
        "parameter that is nearest the output, and at the exchanges of the code after it."
    )
