"""The compiled kernels on torch's tensors. Call them only where `library()` gives one."""

from collections.abc import Sequence
from ctypes import Structure, c_float, c_int64, c_void_p
from typing import Any

import torch

from pretrain_engine.kernels.native.library import library

WIDEST_VECTOR = 16


def _structure(*kinds: Any) -> Any:
    return type("Argument", (Structure,), {"_fields_": [(f"field{n}", kind) for n, kind in enumerate(kinds)]})


_Matrix = _structure(c_void_p, c_int64, c_int64)
_Heads = _structure(c_void_p, c_int64, c_int64, c_int64)
_Shape = _structure(*[c_int64] * 7)


def _argument(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        if isinstance(value, float):
            return c_float(value)
        return c_int64(value) if isinstance(value, int) else value
    if value.dtype != torch.float32 or not value.is_cpu:
        raise TypeError(f"The CPU kernels take FP32 on the CPU, not {value.dtype} on {value.device}.")
    if value.dim() == 1:
        return c_void_p(value.data_ptr())
    return (_Matrix if value.dim() == 2 else _Heads)(value.data_ptr(), *value.stride()[:3])


def call(name: str, *arguments: Any) -> None:
    getattr(library(), name)(*map(_argument, (*arguments, torch.get_num_threads())))


def product_into(out: torch.Tensor, a: torch.Tensor, b: torch.Tensor, *, add: bool) -> None:
    """`out = a @ b`, or `out += a @ b`."""
    if (*out.shape, a.size(1)) != (len(a), b.size(1), len(b)) or out.stride(1) != 1 or not a.numel() * b.numel():
        torch.addmm(out, a, b, beta=int(add), out=out)
    else:
        call("product", out, a, b, *out.shape, len(b), add)


def exponentiate(logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Less each row's largest, in place, in a contiguous matrix. Returns those and the rows' sums, as columns."""
    tops, totals = logits.new_empty(2, len(logits))
    call("exponentiate", logits, tops, totals, *logits.shape)
    return tops.unsqueeze(1), totals.unsqueeze(1)


def by_rows(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def _shape(query: torch.Tensor, key: torch.Tensor, window_left: int) -> Any:
    return _Shape(*query.shape[:2], key.size(1), query.size(2), *key.shape[2:], window_left)


def _sequence_first(query: torch.Tensor) -> torch.Tensor:
    """Of the query's shape, and laid out as Megatron takes it."""
    batch, heads, length, size = query.shape
    return query.new_empty(length, batch, heads, size).permute(1, 2, 0, 3)


def attention_forward(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float, window_left: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """The result, and for each query the logarithm to base 2 of its softmax's denominator, flat."""
    out = _sequence_first(query)
    totals = query.new_empty(query.shape[:3].numel())
    call("attend", out, totals, query, key, value, _shape(query, key, window_left), scale)
    return out, totals


def attention_backward(
    grad_out: torch.Tensor, saved: Sequence[torch.Tensor], scale: float, window_left: int
) -> tuple[torch.Tensor, ...]:
    """`saved` are `attention_forward`'s two results, and then its query, key and value."""
    *_, query, key, _value = saved
    grad_query = _sequence_first(query)
    grad_both = query.new_zeros(2, *query.shape[:2], *key.shape[2:])
    call("attend_backward", grad_query, *grad_both, by_rows(grad_out), *saved, _shape(query, key, window_left), scale)
    return grad_query, *grad_both.unflatten(2, (key.size(1), -1)).sum(3)


def can_attend(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> bool:
    (batch, heads, queries, size) = query.shape
    (_, key_heads, keys, _) = key.shape
    fits = key.shape == value.shape == (batch, key_heads, keys, size) and heads % key_heads == 0 and queries <= keys
    return fits and query.is_cpu and query.dtype == torch.float32 and size % WIDEST_VECTOR == 0
