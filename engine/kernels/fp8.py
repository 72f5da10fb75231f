"""A linear layer's three GEMMs in FP8, each tensor scaled by its current largest magnitude."""

from typing import Any

import torch
import torch.nn.functional as F

from pretrain_engine.kernels.gemm import cpu_product

_VALUES = torch.float8_e4m3fn
_GRADIENTS = torch.float8_e5m2  # less precision and more range
_ALIGNMENT = 16  # of every dimension, for cuBLAS

type Scaled = tuple[torch.Tensor, torch.Tensor]  # FP8 numbers, and what to multiply them by


def quantized(tensor: torch.Tensor, dtype: torch.dtype) -> Scaled:
    """Padded with zeros to the GEMM's alignment."""
    largest = torch.finfo(dtype).max
    scale = tensor.abs().amax().float().clamp(min=1e-12) / largest
    rows, columns = tensor.shape
    if rows % _ALIGNMENT or columns % _ALIGNMENT:
        tensor = F.pad(tensor, (0, -columns % _ALIGNMENT, 0, -rows % _ALIGNMENT))
    return (tensor.float() / scale).clamp_(-largest, largest).to(dtype), scale


def scaled_product(a: Scaled, b: Scaled, dtype: torch.dtype) -> torch.Tensor:
    # cuBLAS takes the left matrix by rows and the right one by columns.
    return torch._scaled_mm(a[0].contiguous(), b[0].T.contiguous().T, a[1], b[1], out_dtype=dtype)


def emulated_product(a: Scaled, b: Scaled, dtype: torch.dtype) -> torch.Tensor:
    """The same numbers from an FP32 GEMM, which a CPU runs far faster."""
    return cpu_product(a[0].float(), b[0].float()).mul_(a[1] * b[1]).to(dtype)


def _product(a: Scaled, b: Scaled, shape: tuple[int, int], dtype: torch.dtype) -> torch.Tensor:
    multiply = emulated_product if a[0].device.type == "cpu" else scaled_product
    return multiply(a, b, dtype)[: shape[0], : shape[1]].contiguous()


class _Fp8Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        x8, (weight8, weight_scale) = quantized(x, _VALUES), quantized(weight, _VALUES)
        ctx.save_for_backward(*x8, weight)  # the weight is cast again, or each micro-batch would hold a copy
        return _product(x8, (weight8.T, weight_scale), (len(x), len(weight)), x.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        x8, x_scale, weight = ctx.saved_tensors
        gradient8, scale = quantized(gradient, _GRADIENTS)
        x_shape = (len(gradient), weight.size(1))
        return (
            _product((gradient8, scale), quantized(weight, _VALUES), x_shape, gradient.dtype),
            _product((gradient8.T, scale), (x8, x_scale), weight.shape, weight.dtype),
        )


def fp8_linear(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """`x @ weight.T`."""
    if x.numel() == 0:  # an expert that got no token: there is no largest magnitude
        return F.linear(x, weight)
    product: torch.Tensor = _Fp8Linear.apply(x.flatten(0, -2), weight)
    return product.unflatten(0, x.shape[:-1])
