from functools import partial

import pytest
import torch

from pretrain_engine.kernels import fp8, gemm
from pretrain_engine.kernels.accumulation import embedding
from pretrain_engine.kernels.grouped_gemm import grouped_linear
from pretrain_engine.kernels.linear import linear


def with_gradients(layer, x, weight):
    result = layer(x, weight)
    direction = torch.randn(result.shape, generator=torch.Generator().manual_seed(1)).to(result.dtype)
    return result, *torch.autograd.grad(result, (x, weight), direction)


def operands(*shapes, dtype=torch.float32):
    torch.manual_seed(0)
    return [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes]


@pytest.fixture(params=[gemm.TORCH, gemm.ONEDNN, gemm.SWAPPED, gemm.NATIVE])
def either_library(request):
    with gemm.using(dict.fromkeys([*gemm.ROLES, gemm.EXPERTS], request.param)):
        yield


@pytest.mark.parametrize("shape", [(2100, 70, 90), (90, 70, 2100)])
@pytest.mark.parametrize("add", [False, True])
def test_product_into(either_library, shape, add):
    rows, inner, columns = shape
    a, b, before = torch.randn(inner, rows).T, torch.randn(inner, columns), torch.randn(rows, columns)
    out = before.clone() if add else torch.full_like(before, torch.nan)
    gemm.product_into(out, a, b, "head", add=add)
    torch.testing.assert_close(out, (a.double() @ b.double() + before * add).float(), atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_cpu_linear_is_the_exact_product_rounded_once(either_library, dtype):
    x, weight = operands((100, 3, 128), (160, 128), dtype=dtype)
    exact = with_gradients(lambda x, weight: (x.double() @ weight.double().T).to(dtype), x, weight)
    tolerance = {"atol": 1e-4, "rtol": max(1e-5, torch.finfo(dtype).eps)}
    torch.testing.assert_close(with_gradients(linear, x, weight), exact, **tolerance)


@pytest.mark.parametrize("counts", [[300, 0, 5, 1], [0, 0, 0, 0]])
def test_grouped_gemm_equals_a_loop(either_library, counts):
    x, weights = operands((sum(counts), 120), (4, 136, 120))

    def looped(x, weights):
        return torch.cat([rows @ weight.T for rows, weight in zip(x.split(counts), weights, strict=True)])

    grouped = with_gradients(partial(grouped_linear, ends=torch.tensor(counts).cumsum(0)), x, weights)
    torch.testing.assert_close(grouped, with_gradients(looped, x, weights), atol=1e-4, rtol=1e-5)


IDS = torch.tensor([[3, 0, 3], [5, 3, 1]])
LAYERS = {
    "linear": (linear, lambda x, weight: x @ weight.T),
    "embedding": (lambda x, table: embedding(IDS, table) * x, lambda x, table: table[IDS] * x),
}


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("has_a_penalty", [False, True])
def test_a_gradient_goes_straight_to_ddps_buffer_and_other_uses_of_the_weight_count(name, has_a_penalty):
    x, weight = operands((2, 3, 8), (6, 8))
    weight.main_grad = torch.ones(6, 8)
    ours, plain = (
        layer(x, weight).square().sum() + (weight.square().sum() if has_a_penalty else 0) for layer in LAYERS[name]
    )
    (expected,) = torch.autograd.grad(plain, weight)
    torch.testing.assert_close(torch.autograd.grad(ours, weight, retain_graph=True)[0], expected)
    assert (weight.main_grad == 1).all(), "asking for a gradient must not add it"
    ours.backward()
    assert weight.grad.is_sparse != has_a_penalty
    torch.testing.assert_close(weight.main_grad.add_(weight.grad), expected + 1)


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
