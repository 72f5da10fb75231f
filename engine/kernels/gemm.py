"""Matrix products that are fast on each device, whatever the inputs' precision."""

import torch

_HALF = (torch.bfloat16, torch.float16)


def widened(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor as a kernel should take it: in FP32 on the CPU, unchanged elsewhere.

    Most CPUs multiply 16-bit numbers ten to a hundred times slower. The result differs only by the
    order of rounding, since 16-bit kernels accumulate in FP32 too.
    """
    return tensor.float() if tensor.device.type == "cpu" and tensor.dtype in _HALF else tensor


def product_into(out: torch.Tensor, a: torch.Tensor, b: torch.Tensor, *, add: bool = False) -> None:
    """`out = a @ b`, or `out += a @ b`, where `out` is FP32 and the inputs may be 16-bit."""
    if a.dtype in _HALF:
        torch.addmm(out, a, b, beta=int(add), out_dtype=torch.float32, out=out)
    else:
        torch.addmm(out, a, b, beta=int(add), out=out)
