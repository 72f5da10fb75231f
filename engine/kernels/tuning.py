"""Chooses the GEMMs by timing them on the run's shapes, and whether compiling pays.

The choices change the rounding, so a cache keeps them for the machine, and a checkpoint for the run.
"""

import hashlib
import json
import math
import os
import platform
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from pretrain_engine.config.keywords import Settings
from pretrain_engine.config.sizing import chunk_size
from pretrain_engine.kernels import gemm
from pretrain_engine.runtime.device import Device
from pretrain_engine.runtime.files import replace_text

type Choices = dict[str, Any]  # as a checkpoint keeps them

WORTH_COMPILING = 500  # steps
_WORTH_TIMING = 2**28  # multiply-adds in a layer's widest product
_LARGEST_TRIAL = 2**31
_TRIALS, _MARGIN = 5, 0.95  # another method must take this share of the usual one's time, or less
_GPU_LIBRARIES = ("cublas", "cublaslt")


def choose(s: Settings, device: Device, vocabulary_rows: int, saved: Choices | None) -> Choices:
    """`saved` are those of the checkpoint that the run continues, which stand on the same kind of device."""
    is_usable = device.is_gpu or gemm.has_onednn()
    if saved and saved["on_gpu"] == device.is_gpu and is_usable:
        return saved | {"compiles": saved["compiles"] and device.compiles}
    tokens, width = s.micro_batch_size * s.seq_length // s.cp, s.ffn_hidden_size // s.tp
    gemms = {} if device.is_gpu else gemm.by_rule()
    if (
        s.gemm_tuning
        and is_usable
        and s.transformer_impl == "local"
        and tokens * s.hidden_size * width >= _WORTH_TIMING
    ):
        dtype = (
            torch.float32
            if not device.is_gpu
            else torch.bfloat16
            if s.bf16
            else torch.half
            if s.fp16
            else torch.float32
        )
        shapes = (tokens, s.hidden_size, width, vocabulary_rows)
        measure = partial(_on_gpu, dtype, *shapes[:3]) if device.is_gpu else partial(_on_cpu, *shapes)
        gemms = _cached([_processor(device), torch.__version__, torch.get_num_threads(), str(dtype), shapes], measure)
    compiles = device.compiles and s.transformer_impl == "local" and s.train_iters >= WORTH_COMPILING
    return {"on_gpu": device.is_gpu, "gemms": gemms, "compiles": compiles}


@contextmanager
def applied(choices: Choices) -> Iterator[None]:
    if not (library := choices["gemms"].get("library")):
        with gemm.using(choices["gemms"]):
            yield
        return
    before = torch.backends.cuda.preferred_blas_library()
    torch.backends.cuda.preferred_blas_library(library)
    try:
        yield
    finally:
        torch.backends.cuda.preferred_blas_library(before)


def _processor(device: Device) -> str:
    if device.is_gpu:
        return device.name
    with suppress(OSError):
        lines = Path("/proc/cpuinfo").read_text().partition("\n\n")[0].splitlines()
        return " ".join(line for line in lines if line.startswith(("model", "cpu family", "flags", "CPU part")))
    return platform.machine()


def _cached(key: list[Any], measure: Callable[[], dict[str, str]]) -> dict[str, str]:
    folder = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "pretrain-engine", "gemms").expanduser()
    path, found = folder / f"{hashlib.sha256(json.dumps(key).encode()).hexdigest()[:32]}.json", None
    with suppress(OSError):  # a read-only home costs only the time
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            with suppress(FileNotFoundError, ValueError, TypeError):
                return dict(json.loads(path.read_bytes()))
            replace_text(path, json.dumps(found := measure()))
    return found or measure()


def _fastest(methods: list[str], trial: Callable[[str], object]) -> str:
    """The first is the usual one. They take turns, and each counts with its best time."""
    seconds = dict.fromkeys(methods, math.inf)
    for method in methods * _TRIALS:
        started = time.perf_counter()
        trial(method)
        seconds[method] = min(seconds[method], time.perf_counter() - started)
    return min(methods, key=lambda method: seconds[method] * (_MARGIN if method == methods[0] else 1))


def _operands(tokens: int, inputs: int, outputs: int, **options: Any) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Of a linear layer's three products. They are no random numbers, which would move the run's."""
    tokens = max(64, min(tokens, _LARGEST_TRIAL // (inputs * outputs))) if options.get("device") == "cpu" else tokens
    shapes = ((tokens, inputs), (outputs, inputs), (tokens, outputs))
    x, weight, gradient = (torch.full(shape, 0.01, **options) for shape in shapes)
    return [(x, weight.T), (gradient, weight), (gradient.T, x)]


def _on_cpu(tokens: int, hidden: int, width: int, rows: int) -> dict[str, str]:
    up, down = (_operands(tokens, *sizes, device="cpu") for sizes in ((hidden, 2 * width), (width, hidden)))
    head = _operands(chunk_size(tokens, rows, is_cpu=True), hidden, min(rows, 8192), device="cpu")
    works: list[Callable[[], object]] = [partial(_products, *pair) for pair in zip(up, down, strict=True)]
    works += [partial(gemm.product_into, torch.zeros(len(a), b.size(1), device="cpu"), a, b) for a, b in head]

    def trial(role: str, work: Callable[[], object], method: str) -> None:
        with gemm.using({role: method}):
            work()

    methods = [gemm.TORCH, gemm.ONEDNN, gemm.SWAPPED]
    return {role: _fastest(methods, partial(trial, role, work)) for role, work in zip(gemm.ROLES, works, strict=True)}


def _products(*pairs: tuple[torch.Tensor, torch.Tensor]) -> None:
    for a, b in pairs:
        gemm.cpu_product(a, b)


def _on_gpu(dtype: torch.dtype, tokens: int, hidden: int, width: int) -> dict[str, str]:
    pairs = _operands(tokens, hidden, 2 * width, device="cuda", dtype=dtype)

    def trial(library: str) -> None:
        with applied({"gemms": {"library": library}}):
            for a, b in pairs * 3:
                a @ b
        torch.cuda.synchronize()

    return {"library": _fastest(list(_GPU_LIBRARIES), trial)}
