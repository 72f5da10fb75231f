import pytest
import torch
import torch.nn.functional as F
from megatron.core.models.common.embeddings.rope_utils import _apply_rotary_pos_emb_bshd

from pretrain_engine.kernels import gemm
from pretrain_engine.kernels.elementwise import rms_norm, rope, swiglu
from tests.kernels.watching import Watch

LENGTH, WIDTH = 25, 96  # the native norm sums 150 rows in three blocks
ANGLES = torch.linspace(-9, 9, LENGTH * WIDTH).view(LENGTH, 1, 1, WIDTH)


def plain_swiglu(x):
    gate, linear = x.chunk(2, -1)
    return F.silu(gate) * linear


PAIRS = {
    "RMSNorm": (lambda x, gain: rms_norm(x, gain, 0.1), lambda x, gain: F.rms_norm(x, gain.shape, gain, 0.1)),
    "SwiGLU": (lambda x, _: swiglu(x), lambda x, _: plain_swiglu(x)),
    "weighted SwiGLU": (
        lambda x, gain: swiglu(x, gain[:3].expand(LENGTH, 2, 3)),
        lambda x, gain: plain_swiglu(x) * gain[:3, None],
    ),
    "RoPE": (
        lambda x, _: rope(x, ANGLES[..., : x.size(3)], 1.5),
        lambda x, _: _apply_rotary_pos_emb_bshd(x, ANGLES[..., : x.size(3)], mscale=1.5),
    ),
}


def check(name, method, dtype=torch.float32, width=WIDTH):
    """Returns whether torch did the arithmetic."""
    torch.manual_seed(0)
    inputs = [torch.randn(shape).to(dtype).requires_grad_() for shape in ((2, LENGTH, 3, 2 * width), (width,))]
    x, gain = inputs[0].transpose(0, 1)[..., :width], inputs[1]  # a strided view, as queries are
    theirs = PAIRS[name][1](x.double(), gain.double()).to(dtype)
    direction = torch.randn_like(theirs)

    def with_gradients(result):
        return result, torch.autograd.grad(result, inputs, direction, retain_graph=True, materialize_grads=True)

    with gemm.using({gemm.ELEMENTWISE: method}), Watch() as watch:
        ours = with_gradients(PAIRS[name][0](x, gain))
    torch.testing.assert_close(
        ours, with_gradients(theirs), **{"atol": 1e-4, "rtol": 1e-5} if dtype.itemsize > 2 else {}
    )
    return any(word in call for call in watch.calls for word in ("silu", "addcmul"))


@pytest.mark.parametrize("name", PAIRS)
@pytest.mark.parametrize("method", [gemm.TORCH, gemm.NATIVE])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_results_and_gradients_are_autograds_in_fp64(name, method, dtype):
    assert check(name, method, dtype) == (method == gemm.TORCH)


@pytest.mark.parametrize("name", PAIRS)
def test_rows_that_are_no_whole_vectors_stay_torchs(name):
    assert check(name, gemm.NATIVE, width=40)


@pytest.mark.parametrize("kernel", [lambda x, factors: rms_norm(x, factors, 0.1), swiglu])
@pytest.mark.parametrize("length", [16, 128])
def test_factors_of_the_wrong_length_are_refused(kernel, length):
    with gemm.using({gemm.ELEMENTWISE: gemm.NATIVE}), pytest.raises(RuntimeError, match="must match the size"):
        kernel(torch.ones(64, 64), torch.ones(length))


def test_the_native_swiglu_is_torchs_at_the_extremes_and_of_no_rows():
    both = torch.ones(2, 32)
    both[0, :8] = torch.tensor([-1e30, -200, -70, 0, 200, 1e30, torch.inf, torch.nan])
    with gemm.using({gemm.ELEMENTWISE: gemm.NATIVE}):
        for x in (both.requires_grad_(), both[:0]):
            results = [(each, *torch.autograd.grad(each.sum(), x)) for each in (swiglu(x), plain_swiglu(x))]
            torch.testing.assert_close(*results, equal_nan=True)


@pytest.mark.parametrize("inference", [False, True])
def test_rope_follows_angles_that_change_in_place(inference):
    with torch.inference_mode(inference):
        x, angles = torch.randn(LENGTH, 2, 3, WIDTH), ANGLES.clone()
        for _ in range(2):
            torch.testing.assert_close(rope(x, angles.add_(1), 1.0), _apply_rotary_pos_emb_bshd(x, angles))
