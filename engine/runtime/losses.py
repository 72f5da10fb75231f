"""Brings every style of `loss_func` into one form: a sum over tokens, and their count."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from pretrain_engine.config.errors import ConfigError, Problem

LM_LOSS = "lm loss"

type Report = dict[str, torch.Tensor]  # a name to [sum, count]


def per_token(
    loss_func: Callable[..., Any], output: Any, tokens_in_micro_batch: int
) -> tuple[torch.Tensor, torch.Tensor, Report]:
    """Calls the loss function. Returns the summed loss, its token count and the report.

    The engine runs Megatron with `calculate_per_token_loss`, which divides the gradients by the
    global batch's token count. A two-value function returns a mean, so it is weighed as if it had
    counted every token of its micro-batch.
    """
    values = loss_func(output)
    if not isinstance(values, tuple | list) or len(values) not in (2, 3) or not isinstance(values[-1], Mapping):
        kinds = [type(value).__name__ for value in (values if isinstance(values, tuple | list) else [values])]
        raise ConfigError(
            Problem(
                f"The loss function returned ({', '.join(kinds)}).",
                "Return (summed loss, token count, report) or (mean loss, report). The report is a dict, or {}.",
            )
        )
    loss = values[0]
    report = dict(values[-1])
    if len(values) == 2:
        loss = loss * tokens_in_micro_batch
        tokens = torch.full((), tokens_in_micro_batch, dtype=torch.int, device=loss.device)
    else:
        tokens = on_device(values[1], loss.device).detach().to(torch.int).reshape(())
    count = tokens.float()
    report.setdefault(LM_LOSS, (loss, count))
    return loss, tokens, {name: _weighed(value, count) for name, value in report.items()}


def on_device(value: Any, device: Any) -> torch.Tensor:
    """A number is filled in there, since copying it from the host would wait for the GPU."""
    if isinstance(value, int | float):
        return torch.full((), value, device=device)
    return torch.as_tensor(value, device=device)


def _weighed(value: Any, count: torch.Tensor) -> torch.Tensor:
    """A mean, or a (sum, count) that may already be summed over ranks, as this micro-batch's share."""
    parts = value if isinstance(value, tuple | list) else [value]
    flat = torch.cat([on_device(part, count.device).detach().float().reshape(-1) for part in parts])
    if len(flat) == 1:
        scale = count
    else:
        scale = torch.where(flat[1] > 0, count / flat[1], 0)
    return torch.stack([flat[0] * scale, count])
