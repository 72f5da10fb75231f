"""The kernels that a run can do without, and which of them serve. In a run, none does until it is checked."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from enum import StrEnum


class Kernel(StrEnum):
    """Checkpoints keep these names, so they must not change."""

    TUNED_GEMMS = "tuned GEMMs"
    TUNED_HEAD_GEMMS = "tuned GEMMs of the output layer"
    NATIVE_EXPERTS = "C++ experts"
    NATIVE_ATTENTION = "C++ attention"
    NATIVE_SOFTMAX = "C++ softmax"
    NATIVE_ELEMENTWISE = "C++ SwiGLU, RMSNorm and RoPE"

    EFFICIENT_ATTENTION = "memory-efficient attention"
    FLASH_ATTENTION = "FlashAttention"
    CUDNN_ATTENTION = "cuDNN attention"
    FP32_OUTPUT = "GEMMs that add in FP32"
    GROUPED_GEMM = "grouped GEMM"
    FP8_GEMM = "FP8 GEMM"
    FUSED_LOSS = "fused loss"

    MEGATRON_FUSIONS = "Megatron's compiled fusions"
    COMPILED_ROPE = "compiled RoPE"
    COMPILED_SWIGLU = "compiled SwiGLU"
    COMPILED_LOSS = "compiled loss"
    COMPILED_FP8_CASTS = "compiled FP8 casts"

    TE_LAYERS = "TE's linear layers"
    TE_FLASH_ATTENTION = "TE's FlashAttention"
    TE_CUDNN_ATTENTION = "TE's cuDNN attention"
    TE_ROPE = "TE's fused RoPE"
    TE_GROUPED_GEMM = "TE's grouped GEMM"
    TE_PERMUTATION = "TE's fused permutation"
    TE_ROUTER = "TE's fused router"


COMPILED = frozenset({Kernel.COMPILED_ROPE, Kernel.COMPILED_SWIGLU, Kernel.COMPILED_LOSS, Kernel.COMPILED_FP8_CASTS})

_serving = frozenset(Kernel) - COMPILED  # outside a run


def serves(kernel: Kernel) -> bool:
    return kernel in _serving


@contextmanager
def serving(kernels: Iterable[Kernel]) -> Iterator[None]:
    global _serving
    before = _serving
    _serving = frozenset(kernels)
    try:
        yield
    finally:
        _serving = before
