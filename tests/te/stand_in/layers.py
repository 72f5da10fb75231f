"""The norms and RoPE."""

from functools import partial

import torch

from tests.te.stand_in.enums import torch_type
from tests.te.stand_in.fp8 import quantize


def _norm(x, gain, bias, eps, out, quantizer, out_type, zero_centered, *, centers):
    assert out is None
    x = x.float()
    mean = x.mean(-1) if centers else torch.zeros(x.shape[:-1])
    centered = x - mean.unsqueeze(-1)
    scale = (centered.square().mean(-1) + eps).rsqrt()
    result = centered * scale.unsqueeze(-1) * (gain.float() + zero_centered)
    if bias is not None:
        result = result + bias
    return quantize(result.to(torch_type(out_type)), quantizer), mean.flatten(), scale.flatten()


def layernorm_fwd(x, gain, bias, eps, out, quantizer, out_type, sm_margin, zero_centered):
    return _norm(x, gain, bias, eps, out, quantizer, out_type, zero_centered, centers=True)


def rmsnorm_fwd(x, gain, eps, out, quantizer, out_type, sm_margin, zero_centered):
    result, _, scale = _norm(x, gain, None, eps, out, quantizer, out_type, zero_centered, centers=False)
    return result, None, scale


def layernorm_bwd(grad, x, mean, scale, gain, sm_margin, zero_centered):
    rows = x.float().flatten(0, -2)
    grad = grad.float().reshape(rows.shape)
    normed = (rows if mean is None else rows - mean.unsqueeze(1)) * scale.unsqueeze(1)
    weighed = grad * (gain.float() + zero_centered)
    grad_x = weighed - normed * (weighed * normed).mean(1, keepdim=True)
    if mean is not None:
        grad_x -= weighed.mean(1, keepdim=True)
    grad_x = (grad_x * scale.unsqueeze(1)).reshape(x.shape).to(x.dtype)
    return grad_x, (grad * normed).sum(0).to(gain.dtype), grad.sum(0).to(gain.dtype)


def rmsnorm_bwd(grad, x, scale, gain, sm_margin, zero_centered):
    return layernorm_bwd(grad, x, None, scale, gain, sm_margin, zero_centered)[:2]


def rmsnorm_bwd_add(grad, x, added, scale, gain, sm_margin, zero_centered):
    grad_x, grad_gain = rmsnorm_bwd(grad, x, scale, gain, sm_margin, zero_centered)
    return grad_x + added.view_as(grad_x), grad_gain


def _rope(direction, x, angles, starts, layout, interleaved, bounds, cp_size, cp_rank):
    """A rotation's gradient is the rotation back."""
    assert layout.name == "NVTE_SBHD" and starts is None and cp_size == 1
    angles = direction * angles[: len(x)]
    turned, kept = x.float().split([angles.size(-1), x.size(-1) - angles.size(-1)], -1)
    if interleaved:
        quarter_turn = torch.stack([-turned[..., 1::2], turned[..., 0::2]], -1).flatten(-2)
    else:
        first, second = turned.chunk(2, -1)
        quarter_turn = torch.cat([-second, first], -1)
    return torch.cat([turned * angles.cos() + quarter_turn * angles.sin(), kept], -1).to(x.dtype)


KERNELS = {
    "layernorm_fwd": layernorm_fwd,
    "layernorm_bwd": layernorm_bwd,
    "rmsnorm_fwd": rmsnorm_fwd,
    "rmsnorm_bwd": rmsnorm_bwd,
    "rmsnorm_bwd_add": rmsnorm_bwd_add,
    "fused_rope_forward": partial(_rope, 1),
    "fused_rope_backward": partial(_rope, -1),
}
