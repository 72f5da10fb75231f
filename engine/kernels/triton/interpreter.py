"""Makes Triton's interpreter compute as a GPU does, so that a CPU can rehearse and test the kernels.

As it comes, it truncates to BF16, loses the carry when it rounds to FP8, takes BF16's bits for integers in
arithmetic, and cannot loop up to an argument with a recent numpy.
"""

from collections.abc import Callable
from functools import wraps
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

# numpy lacks these, so the interpreter keeps their bits in unsigned integers.
_NARROW = {
    "bf16": (torch.bfloat16, torch.uint16),
    "fp8e4nv": (torch.float8_e4m3fn, torch.uint8),
    "fp8e5": (torch.float8_e5m2, torch.uint8),
}


def compute_as_a_gpu() -> None:
    """For the rest of the process, in which `TRITON_INTERPRET` has already replaced every kernel."""
    builder = InterpreterBuilder
    builder.cast_impl = _casting(builder.cast_impl)
    builder.create_fp_to_fp = lambda self, source, kind, rounding: self.cast_impl(source, kind)
    builder.get_bf16 = lambda self, value: _narrowed(np.array([value]), tl.bfloat16)
    for name in ("binary_op", "ternary_op", "create_fma", "create_dot"):
        setattr(builder, name, _in_fp32(getattr(builder, name)))
    interpreter._patch_lang = _once(interpreter._patch_lang)


def _is_narrow(value: Any) -> bool:
    return isinstance(value, TensorHandle) and value.dtype.scalar.name in _NARROW and value.data.dtype.kind == "u"


def _widened(value: Any) -> Any:
    if not _is_narrow(value):
        return value
    dtype, _ = _NARROW[value.dtype.scalar.name]
    return TensorHandle(torch.from_numpy(value.data.copy()).view(dtype).float().numpy(), tl.float32)


def _narrowed(numbers: np.ndarray, kind: Any) -> TensorHandle:
    dtype, bits = _NARROW[kind.name]
    wide = torch.from_numpy(numbers.astype(np.float32))
    if kind.is_fp8():  # a GPU's conversion saturates
        wide = wide.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max)
    return TensorHandle(wide.to(dtype).view(bits).numpy(), kind)


def _casting(cast: Callable[..., TensorHandle]) -> Callable[..., TensorHandle]:
    def cast_to_nearest(self: Any, source: TensorHandle, kind: Any) -> TensorHandle:
        source = _widened(source)
        if kind.scalar.name in _NARROW:
            return _narrowed(source.data, kind.scalar)
        return cast(self, source, kind)

    return cast_to_nearest


def _in_fp32(operation: Callable[..., TensorHandle]) -> Callable[..., TensorHandle]:
    @wraps(operation)
    def compute(self: Any, *arguments: Any) -> TensorHandle:
        if not any(map(_is_narrow, arguments)):
            return operation(self, *arguments)
        result = operation(self, *map(_widened, arguments))
        # The last operand has the result's type: of a product, that is the accumulator.
        last = [argument for argument in arguments if isinstance(argument, TensorHandle)][-1]
        if _is_narrow(last) and result.data.dtype != bool:
            return _narrowed(result.data, last.dtype.scalar)
        return result

    return compute


def _once(patch_language: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """The interpreter would replace the language's functions anew at each call of one, which is most of its time."""
    prepared = set()

    def prepare(function: Any) -> Any:
        if function.__module__ not in prepared:
            prepared.add(function.__module__)
            patch_language(function)
            tl.tensor.__index__ = lambda self: int(self.handle.data.item())
        return SimpleNamespace(restore=lambda: None)

    return prepare
