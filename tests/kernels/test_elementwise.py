import pytest
import torch
import torch.nn.functional as F
from megatron.core.models.common.embeddings.rope_utils import _apply_rotary_pos_emb_bshd

from pretrain_engine.kernels.elementwise import rms_norm, rope, swiglu

ANGLES = torch.linspace(-9, 9, 5 * 8).view(5, 1, 1, 8)
PAIRS = {
    "RMSNorm": (lambda x, gain: rms_norm(x, gain, 0.1), lambda x, gain: F.rms_norm(x, (8,), gain, 0.1)),
    "SwiGLU": (lambda x, _: swiglu(x), lambda x, _: F.silu(x[..., :4]) * x[..., 4:]),
    "weighted SwiGLU": (
        lambda x, gain: swiglu(x, gain[:3].expand(5, 2, 3)),
        lambda x, gain: F.silu(x[..., :4]) * x[..., 4:] * gain[:3, None],
    ),
    "RoPE": (lambda x, _: rope(x, ANGLES, 1.5), lambda x, _: _apply_rotary_pos_emb_bshd(x, ANGLES, mscale=1.5)),
}


@pytest.mark.parametrize("name", PAIRS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_results_and_gradients_are_autograds_in_fp64(name, dtype):
    torch.manual_seed(0)
    inputs = [torch.randn(shape).to(dtype).requires_grad_() for shape in ((2, 5, 3, 16), (8,))]
    x, gain = inputs[0].transpose(0, 1)[..., :8], inputs[1]  # a strided view, as queries are
    ours, theirs = PAIRS[name][0](x, gain), PAIRS[name][1](x.double(), gain.double()).to(dtype)
    direction = torch.randn_like(theirs)
    gradients = [
        torch.autograd.grad(each, inputs, direction, retain_graph=True, materialize_grads=True)
        for each in (ours, theirs)
    ]
    torch.testing.assert_close((ours, gradients[0]), (theirs, gradients[1]))
