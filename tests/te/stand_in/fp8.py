"""Casts to and from FP8 with one scale a tensor, as on Hopper, where a GEMM may need the transpose as a copy."""

import torch
import torch.distributed as dist

from tests.te.stand_in.enums import torch_type


def _transposed(data):
    return data.movedim(-1, 0).contiguous()


def values(tensor, *, by_columns=False):
    """In FP32. Of an FP8 tensor it reads only the copy that cuBLAS would, so a missing or stale one shows."""
    if not hasattr(tensor, "_scale_inv"):
        return tensor.float()
    if by_columns:
        assert tensor._transpose is not None and not tensor._transpose_invalid, "the transpose is not there"
        data = tensor._transpose.movedim(0, -1)
    else:
        data = tensor._data
    return data.view(torch_type(tensor._fp8_dtype)).float() * tensor._scale_inv


def create_empty_quantized_tensor(quantizer, shape, dtype, device=None, pin_memory=False):
    from transformer_engine.pytorch import Float8Tensor, Float8TensorStorage

    data = torch.zeros(shape, dtype=torch.uint8)
    fields = {
        "data": data if quantizer.rowwise_usage else None,
        "data_transpose": _transposed(data).clone() if quantizer.columnwise_usage else None,
        "fp8_scale_inv": torch.ones(1),
        "fp8_dtype": quantizer.dtype,
        "quantizer": quantizer,
    }
    if quantizer.internal:
        return Float8TensorStorage(fake_dtype=dtype, **fields)
    return Float8Tensor(shape=shape, dtype=dtype, device=data.device, **fields)


def _amax(tensor):
    return tensor.abs().amax().float().reshape(1) if tensor.numel() else torch.zeros(1)


def _scale_for(amax, largest):
    return torch.where(amax > 0, largest / amax, 1).clamp(max=torch.finfo(torch.float32).max)


def _store(output, name, data):
    """In place where there is memory, since a parameter's lies in DDP's buffer."""
    if data is None or getattr(output, name) is None:
        setattr(output, name, data)
    else:
        getattr(output, name).copy_(data)


def quantize(tensor, quantizer, output=None, noop=None):
    if quantizer is None:
        return tensor
    if output is None:
        output = create_empty_quantized_tensor(quantizer, list(tensor.shape), tensor.dtype)
    kind = torch_type(quantizer.dtype)
    largest = torch.finfo(kind).max
    amax = _amax(tensor)
    if type(quantizer).__name__ == "Float8Quantizer":  # delayed scaling
        scale = quantizer.scale
        if quantizer.amax.numel():
            quantizer.amax.copy_(torch.maximum(quantizer.amax, amax))
    else:
        assert type(quantizer).__name__ == "Float8CurrentScalingQuantizer", "the stand-in has no block scaling"
        if quantizer.with_amax_reduction:
            dist.all_reduce(amax, dist.ReduceOp.MAX, quantizer._canonicalized_amax_reduction_group())
        scale = _scale_for(amax, largest)
    data = (tensor.float() * scale).clamp(-largest, largest).to(kind).view(torch.uint8)
    _store(output, "_data", data if quantizer.rowwise_usage else None)
    _store(output, "_transpose", _transposed(data).clone() if quantizer.columnwise_usage else None)
    output._transpose_invalid = not quantizer.columnwise_usage
    output._scale_inv.copy_(1 / scale)
    return output


def split_quantize(tensor, split_sections, quantizer_list, disable_bulk_allocation=False):
    return [quantize(*pair) for pair in zip(tensor.split(split_sections), quantizer_list, strict=True)]


def bgrad_quantize(grad, quantizer):
    return grad.float().flatten(0, -2).sum(0).to(grad.dtype), quantize(grad, quantizer)


def fp8_transpose(data, dtype, out=None):
    return _transposed(data).clone() if out is None else out.copy_(_transposed(data).view_as(out))


def compute_amax(tensor, amax):
    amax.copy_(_amax(tensor))


def multi_tensor_compute_scale_and_scale_inv(chunk_size, noop, lists, largest, powers_of_two, epsilon):
    for amax, scale, inverse in zip(*lists, strict=True):
        scale.copy_(_scale_for(amax, largest))
        inverse.copy_(1 / scale)


def fused_amax_and_scale_update_after_reduction(newest, histories, scales, algorithm, dtype, margin):
    amaxes = newest.split([history.size(1) for history in histories])
    for amax, history, scale in zip(amaxes, histories, scales, strict=True):
        history[0] = amax
        amax = history.amax(0) if algorithm == "max" else amax
        scale.copy_(torch.where(amax > 0, torch.finfo(torch_type(dtype)).max / amax / 2**margin, scale))
        history.copy_(history.roll(-1, 0))
        history[0] = 0


def copy_rows(source, target, source_rows, target_rows):
    """Pads each expert's rows with zeros, or takes that padding off."""
    target.zero_()
    for old, new in zip(source.split(source_rows), target.split(target_rows), strict=True):
        count = min(len(old), len(new))
        new[:count] = old[:count]


KERNELS = {
    "create_empty_quantized_tensor": create_empty_quantized_tensor,
    "quantize": quantize,
    "split_quantize": split_quantize,
    "bgrad_quantize": bgrad_quantize,
    "fp8_transpose": fp8_transpose,
    "compute_amax": compute_amax,
    "multi_tensor_compute_scale_and_scale_inv": multi_tensor_compute_scale_and_scale_inv,
    "fused_amax_and_scale_update_after_reduction": fused_amax_and_scale_update_after_reduction,
    "fused_multi_row_padding": copy_rows,
    "fused_multi_row_unpadding": copy_rows,
}
