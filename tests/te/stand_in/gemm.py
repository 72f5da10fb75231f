"""cuBLAS's GEMMs. They think in columns, so with torch's rows the product is B times A."""

from tests.te.stand_in.enums import torch_type
from tests.te.stand_in.fp8 import quantize, values


def _product(a, transpose_a, b, transpose_b):
    """The product, and the gradient of a bias where B is the output's gradient."""
    a = values(a, by_columns=not transpose_a).flatten(0, -2)
    b = values(b, by_columns=transpose_b)
    rows = b.flatten(0, -2)
    return (rows.T if transpose_b else b) @ (a.T if transpose_a else a), rows.sum(0)


def _write(out, result, accumulate):
    result = result.reshape(out.shape)
    return out.copy_(result + out if accumulate else result)


def generic_gemm(
    a, transpose_a, b, transpose_b, out, quantizer, out_type, bias, bias_type, gelu, gelu_in, grad,
    workspace, workspace_size, accumulate, split_accumulator, *, comm_overlap, alpha, **unused,
):  # fmt: skip
    assert not gelu and comm_overlap is None and alpha == 1, "the stand-in has a plain GEMM alone"
    result, column_sums = _product(a, transpose_a, b, transpose_b)
    if bias is not None and not grad:
        result = result + bias
    if out is None:
        out = result.to(a.dtype if out_type is None else torch_type(out_type))
    else:
        _write(out, result, accumulate)
    bias_grad = column_sums.to(out.dtype) if bias is not None and grad else None
    return quantize(out, quantizer), bias_grad, None, None


def te_general_grouped_gemm(
    a_list, transpose_a, b_list, transpose_b, outs, out_type, splits, biases, bias_type, single_output,
    pre_gelu, grad, workspaces, workspace_size, accumulate, split_accumulator, sm_count,
):  # fmt: skip
    if single_output:
        outs = outs[0].flatten(0, -2).split(list(splits))
    for a, b, out, bias in zip(a_list, b_list, outs, biases, strict=True):
        result, column_sums = _product(a, transpose_a, b, transpose_b)
        if bias.numel() and grad:
            bias.copy_(column_sums)
        elif bias.numel():
            result = result + bias
        _write(out, result, accumulate)
    return biases


KERNELS = {"generic_gemm": generic_gemm, "te_general_grouped_gemm": te_general_grouped_gemm}
