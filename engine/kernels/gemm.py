"""Matrix products that are fast on each device, whatever the inputs' precision."""

from functools import cache
from pathlib import Path

import torch

_HALF = (torch.bfloat16, torch.float16)
_ONEDNN_SMALLEST = 2**22  # multiply-adds; below this its set-up costs more than it gains
_ONEDNN_BLOCK = 1024  # it cannot write into a given tensor, so results pass through the cache in blocks


def widened(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor as a kernel should take it: in FP32 on the CPU, unchanged elsewhere.

    Most CPUs multiply 16-bit numbers ten to a hundred times slower. The result differs only by the
    order of rounding, since 16-bit kernels accumulate in FP32 too.
    """
    return tensor.float() if tensor.device.type == "cpu" and tensor.dtype in _HALF else tensor


@cache
def prefers_onednn() -> bool:
    """On AMD's CPUs with AVX-512, oneDNN multiplies about twice as fast as MKL, torch's default.

    A rule and not a timing, so that a resumed run rounds as the first part did.
    """
    if torch.backends.cpu.get_cpu_capability() != "AVX512" or not hasattr(torch.ops.mkldnn, "_linear_pointwise"):
        return False
    description = Path("/proc/cpuinfo")
    return description.exists() and "AuthenticAMD" in description.read_text()


def _suits_onednn(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.device.type == "cpu" and a.numel() * b.size(1) >= _ONEDNN_SMALLEST and prefers_onednn()


def cpu_product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """`a @ b` in FP32, without a gradient."""
    a, b = widened(a), widened(b)
    if not _suits_onednn(a, b):
        return a @ b
    b = b if b.is_contiguous() or b.T.is_contiguous() else b.contiguous()
    product: torch.Tensor = torch.ops.mkldnn._linear_pointwise(a, b.T, None, "none", [], "")
    return product


def product_into(out: torch.Tensor, a: torch.Tensor, b: torch.Tensor, *, add: bool = False) -> None:
    """`out = a @ b`, or `out += a @ b`, where `out` is FP32 and the inputs may be 16-bit."""
    if a.dtype in _HALF:
        torch.addmm(out, a, b, beta=int(add), out_dtype=torch.float32, out=out)
    elif not _suits_onednn(a, b):
        torch.addmm(out, a, b, beta=int(add), out=out)
    else:
        axis = int(out.size(1) > out.size(0))
        for part, piece in zip(out.split(_ONEDNN_BLOCK, axis), (a, b)[axis].split(_ONEDNN_BLOCK, axis), strict=True):
            (part.add_ if add else part.copy_)(cpu_product(a, piece) if axis else cpu_product(piece, b))
