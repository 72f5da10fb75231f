import pytest
import torch

from pretrain_engine.kernels import fp8, gemm
from pretrain_engine.kernels.experts import _still_when_idle, grouped_linear
from pretrain_engine.kernels.linear import cpu_linear
from tests.kernels.watching import Watch


def with_gradients(linear, x, weight):
    result = linear(x, weight)
    direction = torch.randn(result.shape, generator=torch.Generator().manual_seed(1)).to(result.dtype)
    return result, *torch.autograd.grad(result, (x, weight), direction)


def operands(*shapes, dtype=torch.float32):
    torch.manual_seed(0)
    return [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes]


@pytest.fixture(params=[gemm.TORCH, gemm.ONEDNN, gemm.SWAPPED])
def either_library(request):
    with gemm.using(dict.fromkeys(gemm.ROLES, request.param)):
        yield


@pytest.mark.parametrize("shape", [(2100, 70, 90), (90, 70, 2100)])
@pytest.mark.parametrize("add", [False, True])
def test_product_into(either_library, shape, add):
    rows, inner, columns = shape
    a, b, before = torch.randn(inner, rows).T, torch.randn(inner, columns), torch.randn(rows, columns)
    out = before.clone() if add else torch.full_like(before, torch.nan)
    gemm.product_into(out, a, b, add=add)
    torch.testing.assert_close(out, (a.double() @ b.double() + before * add).float(), atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_cpu_linear_is_the_exact_product_rounded_once(either_library, dtype):
    x, weight = operands((100, 3, 128), (160, 128), dtype=dtype)
    exact = with_gradients(lambda x, weight: (x.double() @ weight.double().T).to(dtype), x, weight)
    tolerance = {"atol": 1e-4, "rtol": max(1e-5, torch.finfo(dtype).eps)}
    torch.testing.assert_close(with_gradients(cpu_linear, x, weight), exact, **tolerance)


@pytest.mark.parametrize("counts", [[3, 0, 5, 1], [0, 0, 0, 0]])
def test_grouped_gemm_is_one_call_and_equals_a_loop(counts):
    x, weights = operands((sum(counts), 16), (4, 24, 16))
    ends = torch.tensor(counts).cumsum(0).int()

    def looped(x, weights):
        return torch.cat([rows @ weight.T for rows, weight in zip(x.split(counts), weights, strict=True)])

    with Watch() as watch:
        grouped = with_gradients(lambda x, weights: grouped_linear(x, weights, ends), x, weights)
    torch.testing.assert_close(grouped, with_gradients(looped, x, weights))
    assert watch.calls["_grouped_mm"] == 3 * bool(sum(counts))


def test_an_idle_experts_gradient_is_zero_whatever_the_kernel_leaves():
    (weights,) = operands((3, 2, 2))
    left = torch.tensor([1, torch.nan, 3]).view(3, 1, 1).expand(3, 2, 2)
    _still_when_idle(weights, torch.tensor([4, 0, 1])).backward(left)
    assert weights.grad[:, 0, 0].tolist() == [1, 0, 3]


def test_fp8_has_the_error_of_its_formats_at_any_magnitude():
    x, weight = operands((33, 2, 40), (50, 40))
    x = (x * 1e-6).detach().requires_grad_()
    pairs = zip(
        with_gradients(fp8.fp8_linear, x, weight),
        with_gradients(lambda x, w: x @ w.T, x, weight),
        strict=True,
    )
    forward, *backward = (float((got - exact).detach().norm() / exact.detach().norm()) for got, exact in pairs)
    # Rounding to 3 bits of mantissa errs by about 2.7%, and to 2 bits by 5.3%. Two operands add in squares.
    assert forward == pytest.approx(0.038, rel=0.2)
    assert backward == pytest.approx([0.059, 0.059], rel=0.2)


def test_fp8_emulation_is_torchs_scaled_mm(monkeypatch):
    x, weight = operands((33, 40), (50, 40))
    emulated = with_gradients(fp8.fp8_linear, x, weight)
    monkeypatch.setattr(fp8, "emulated_product", fp8.scaled_product)
    torch.testing.assert_close(with_gradients(fp8.fp8_linear, x, weight), emulated, atol=1e-4, rtol=1e-4)
