"""Where a GPU's step goes, by the names of the kernels that torch's profiler has seen."""

import re
from collections.abc import Iterable
from typing import Any

import torch

GEMMS = "GEMMs"
ATTENTION = "attention"
OTHERS = "other kernels"
IDLE = "idle"

_INDUCTORS = re.compile(r"triton_(poi|red|per|for)_")  # they are named after their neighbours, GEMMs among them
_ATTENTION = re.compile(r"flash|fmha|sdpa|attn|attention|delta_rule", re.IGNORECASE)
_GEMM = re.compile(r"gemm|nvjet|cutlass|cublas|xmma|matmul", re.IGNORECASE)


def kind_of(kernel: str) -> str:
    if _INDUCTORS.match(kernel):
        return OTHERS
    if _ATTENTION.search(kernel):  # first, since these are made of CUTLASS too
        return ATTENTION
    return GEMMS if _GEMM.search(kernel) else OTHERS


def shares_of(kernels: Iterable[tuple[float, float, str]], step_seconds: float) -> dict[str, float]:
    """Each kernel is its start and end in seconds, and its name. Where two overlap, the earlier one counts.

    `step_seconds` are of steps without the profiler, which slows the host and would add idle time.
    """
    seconds = dict.fromkeys((GEMMS, ATTENTION, OTHERS), 0.0)
    counted_until = float("-inf")
    for start, end, name in sorted(kernels):
        seconds[kind_of(name)] += max(0.0, end - max(start, counted_until))
        counted_until = max(counted_until, end)
    busy = sum(seconds.values())
    whole = max(step_seconds, busy)
    return {kind: each / whole for kind, each in seconds.items()} | {IDLE: 1 - busy / whole}


def started_profiler() -> Any:
    activities = torch.profiler.ProfilerActivity
    profiler = torch.profiler.profile(activities=[activities.CUDA if torch.cuda.is_available() else activities.CPU])
    profiler.start()
    return profiler


def stopped(profiler: Any, step_seconds: float) -> dict[str, float] | None:
    """None if it has seen no kernel, as where a machine forbids tracing them."""
    profiler.stop()
    kernels = [
        (event.time_range.start / 1e6, event.time_range.end / 1e6, event.name)
        for event in profiler.events()
        if event.device_type == torch.autograd.DeviceType.CUDA and not event.is_user_annotation
    ]
    return shares_of(kernels, step_seconds) if kernels else None


def in_words(shares: dict[str, float] | None) -> str:
    return ", ".join(f"{kind} {share:.0%}" for kind, share in (shares or {}).items())
