"""The trial of the Triton update, against torch's AdamW and Muon's formula."""

from typing import Any

import torch

from pretrain_engine.config.keywords import Settings
from pretrain_engine.kernels.checking.comparing import Sizes, gap, largest

_LENGTHS = (1, 4099, 70000)  # aligned and not, and over several programs
_FACTOR = 0.3
_GROUP: dict[str, Any] = {"lr": 0.5, "weight_decay": 0.4, "betas": (0.8, 0.9), "eps": 0.1}  # each large enough to show
_MOMENTUM = 0.7
_TYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


def trial_arguments(s: Settings) -> tuple[Any, ...] | None:
    """None for an optimizer that the kernel does not carry out."""
    if s.optimizer == "muon":
        return torch.float32, torch.float32, s.value("muon_nesterov")
    moments = [s.value("exp_avg_dtype"), s.value("exp_avg_sq_dtype")]
    if s.optimizer != "adam" or not s.value("decoupled_weight_decay") or "fp16" in moments:
        return None
    return _TYPES[moments[0]], _TYPES[moments[1]], None


def triton_update(sizes: Sizes, mean_type: torch.dtype, square_type: torch.dtype, nesterov: bool | None) -> float:
    """`nesterov` is None without Muon."""
    gaps = []
    for zeroes in (True, False):
        gaps.append(_adamw(sizes, mean_type, square_type, zeroes))
        if nesterov is not None:
            gaps.append(_muon(sizes, nesterov, zeroes))
    return largest(gaps)


class _Case:
    """Master weights with gradients and 16-bit weights, and the update that is to carry out all three."""

    def __init__(self, sizes: Sizes, zeroes: bool) -> None:
        from pretrain_engine.kernels.triton.update import OnePass

        self.update = OnePass(sizes.device)
        self.update.factor.fill_(_FACTOR)
        self.update.zeroes = zeroes
        shapes = [(length,) for length in _LENGTHS]
        drawn = sizes.random(*shapes * 3, dtype=torch.float32)
        self.masters, grads, self.means = drawn[:3], drawn[3:6], drawn[6:]
        self.first_masters = torch.cat(self.masters)
        self.scaled_grads = torch.cat(grads) * _FACTOR
        for master, grad in zip(self.masters, grads, strict=True):
            master.grad = grad
            if sizes.dtype != torch.float32:
                self.update.weights[master] = torch.zeros_like(master, dtype=sizes.dtype), 0

    def gaps(self, expected_masters: torch.Tensor) -> list[float]:
        grads = torch.cat([master.grad for master in self.masters if master.grad is not None])
        gaps = [gap(torch.cat(self.masters), expected_masters)]
        gaps.append(gap(grads, self.scaled_grads * (not self.update.zeroes)))
        if self.update.weights:
            gaps.append(gap(torch.cat([weight for weight, _ in self.update.weights.values()]), expected_masters))
        return gaps


def _adamw(sizes: Sizes, mean_type: torch.dtype, square_type: torch.dtype, zeroes: bool) -> float:
    from pretrain_engine.kernels.triton.update import Piece

    case = _Case(sizes, zeroes)
    squares = [mean.square().to(square_type) for mean in case.means]
    means = [mean.to(mean_type) for mean in case.means]
    expected = case.first_masters
    expected.grad = case.scaled_grads
    plain = torch.optim.AdamW([expected], **_GROUP, foreach=False)
    state = plain.state[expected]
    state |= {"exp_avg": torch.cat(means).float(), "exp_avg_sq": torch.cat(squares).float()}
    state["step"] = torch.ones((), device="cpu")
    plain.step()

    tensors = zip(case.masters, means, squares, strict=True)
    case.update.adamw([Piece(master, 0, len(master), mean, square) for master, mean, square in tensors], _GROUP, 2)
    of_moments = [gap(torch.cat(means), state["exp_avg"]), gap(torch.cat(squares), state["exp_avg_sq"])]
    # In an FP32 run the limit is one for FP32, which a moment in BF16 would miss by its rounding alone.
    roundings = [torch.finfo(dtype).eps for dtype in (mean_type, square_type)]
    return largest([*case.gaps(expected), *(each - eps for each, eps in zip(of_moments, roundings, strict=True))])


def _muon(sizes: Sizes, nesterov: bool, zeroes: bool) -> float:
    """With the directions as the updates, in the reverse order of the tensors."""
    from pretrain_engine.kernels.triton.update import Piece

    case = _Case(sizes, zeroes)
    mean = torch.cat(case.means).lerp(case.scaled_grads, 1 - _MOMENTUM)
    direction = case.scaled_grads.lerp(mean, _MOMENTUM) if nesterov else mean
    expected = case.first_masters * (1 - _GROUP["lr"] * _GROUP["weight_decay"]) - _GROUP["lr"] * direction

    pieces = [
        Piece(master, 0, len(master), case.means[number], offset=sum(_LENGTHS[number + 1 :]))
        for number, master in enumerate(case.masters)
    ]
    directions = torch.empty_like(direction, dtype=torch.float32 if sizes.dtype == torch.float32 else torch.bfloat16)
    case.update.muon_momentum(pieces, directions, _MOMENTUM, nesterov=nesterov)
    case.update.muon_step(pieces, directions, _GROUP)
    return largest([*case.gaps(expected), gap(torch.cat(case.means), mean)])
