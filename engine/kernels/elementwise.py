"""RMSNorm, SwiGLU and RoPE, with their gradients written out, where no native or compiled kernel serves.

Autograd would take two to three times as many passes over memory, and keep more for the backward pass.
16-bit input is computed in FP32 and rounded once.
"""

from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.transformer.mlp import MLP
from torch.autograd.function import once_differentiable

from pretrain_engine.kernels import compiled, gemm
from pretrain_engine.kernels.capturing import is_capturing
from pretrain_engine.kernels.native import elementwise as native
from pretrain_engine.runtime.fast_kernels import Kernel, active, serves


def _is_native(x: torch.Tensor, parts: int = 1) -> bool:
    return gemm.method_of(gemm.ELEMENTWISE) == gemm.NATIVE and native.takes(x, parts)


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, gain: torch.Tensor, eps: float) -> torch.Tensor:
        wide = x.float()
        scale = torch.linalg.vector_norm(wide, dim=-1, keepdim=True).square_().div_(x.size(-1)).add_(eps).rsqrt_()
        ctx.save_for_backward(x, gain, scale)
        return (wide * scale).mul_(gain).to(x.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, None]:
        x, gain, scale = ctx.saved_tensors
        width = x.size(-1)
        wide = x.float().reshape(-1, width)
        gradient = gradient.float().reshape(-1, width)
        scale = scale.reshape(-1, 1)
        both = gradient * wide
        grad_gain = scale.T @ both
        along = (both @ gain.float()).unsqueeze(1) * scale.square() / width
        grad_x = torch.mul(gradient, gain, out=both).addcmul_(wide, along, value=-1).mul_(scale)
        return grad_x.view(x.shape).to(x.dtype), grad_gain.view_as(gain).to(gain.dtype), None


def rms_norm(x: torch.Tensor, gain: torch.Tensor, eps: float) -> torch.Tensor:
    fits = gain.shape == x.shape[-1:]  # the native kernels check no bounds
    result: torch.Tensor = (native.RmsNorm if fits and _is_native(x) else _RmsNorm).apply(x, gain, eps)
    return result


class _Swiglu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, both: torch.Tensor, weights: torch.Tensor | None) -> torch.Tensor:
        ctx.save_for_backward(both, weights)
        gate, linear = both.float().chunk(2, -1)
        result = F.silu(gate).mul_(linear)
        return (result if weights is None else result.mul_(weights.unsqueeze(-1))).to(both.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
        both, weights = ctx.saved_tensors
        gate, linear = both.float().chunk(2, -1)
        grad_both = torch.empty_like(both, dtype=torch.float32)
        grad_weights = None
        grad_gate, grad_linear = grad_both.chunk(2, -1)
        torch.ops.aten.silu.out(gate, out=grad_linear).mul_(gradient)
        if weights is not None:
            grad_weights = torch.mul(grad_linear, linear, out=grad_gate).sum(-1)
        torch.ops.aten.silu_backward.grad_input(torch.mul(linear, gradient, out=grad_gate), gate, grad_input=grad_gate)
        return (grad_both if weights is None else grad_both.mul_(weights.unsqueeze(-1))).to(both.dtype), grad_weights


def swiglu(both: torch.Tensor, weights: torch.Tensor | None = None) -> torch.Tensor:
    """The last axis holds the gates, then the linear parts. `weights` has a factor for each row."""
    if serves(Kernel.COMPILED_SWIGLU):
        return compiled.swiglu(both, weights)
    fits = weights is None or weights.shape == both.shape[:-1]
    result: torch.Tensor = (native.Swiglu if fits and _is_native(both, 2) else _Swiglu).apply(both, weights)
    return result


class SwigluMLP(MLP):
    def forward(self, hidden_states: torch.Tensor, per_token_scale: torch.Tensor | None = None, **kwargs: Any) -> Any:
        config = self.config
        is_altered = (
            config.add_bias_linear
            or config.glu_linear_offset
            or config.activation_func_clamp_value is not None
            or config.activation_func_tanh_clamp_scale is not None
        )
        if is_altered or not (config.gated_linear_unit and self.activation_func is F.silu):
            return super().forward(hidden_states, per_token_scale, **kwargs)
        return self.linear_fc2(swiglu(self.linear_fc1(hidden_states)[0], per_token_scale))


def _turned(x: torch.Tensor, same: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """`x * same`, plus `x` with its halves swapped times `other`."""
    if serves(Kernel.COMPILED_ROPE):
        return compiled.rope(x.detach(), same, other)
    if _is_native(x, 2) and x.dim() == 4 and same.shape == (len(x), 1, 1, x.size(3)):
        return native.turned(x, same, other)
    result = x * same
    for half, source, factor in zip(result.chunk(2, -1), x.chunk(2, -1)[::-1], other.chunk(2, -1), strict=True):
        half.addcmul_(source, factor)
    return result.to(x.dtype)


def _factors(angles: torch.Tensor, scale: float) -> tuple[torch.Tensor, ...]:
    """`_turned`'s `same`, then its `other` forwards and backwards."""
    early, late = (angles.sin() * scale).chunk(2, -1)
    return angles.cos() * scale, torch.cat([-early, late], -1), torch.cat([late, -early], -1)


def _shared_factors(angles: torch.Tensor, scale: float) -> tuple[torch.Tensor, ...]:
    """Every layer asks for those of the same angles."""
    caches = active().caches
    if not caches or angles.is_inference() or is_capturing(angles):  # an inference tensor has no version
        return _factors(angles, scale)
    variant = (scale, angles._version)
    if not caches.rope_factors or caches.rope_factors[0] is not angles or caches.rope_factors[1] != variant:
        caches.rope_factors = (angles, variant, _factors(angles, scale))
    factors: tuple[torch.Tensor, ...] = caches.rope_factors[2]
    return factors


class _Rope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, angles: torch.Tensor, scale: float) -> torch.Tensor:
        same, forwards, backwards = _shared_factors(angles, scale)
        ctx.factors = same, backwards
        return _turned(x, same, forwards)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return _turned(gradient, *ctx.factors), None, None


def rope(x: torch.Tensor, angles: torch.Tensor, scale: float) -> torch.Tensor:
    """Turns each pair of `x[..., i]` and `x[..., i + half]`. `angles` has an entry for both, and no gradient."""
    result: torch.Tensor = _Rope.apply(x, angles, scale)
    return result
