"""Casts a matrix to FP8 by rows and by columns at once, and adds a product of such matrices to an FP32 one."""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

_LINE, _TILE = 16384, 128


@triton.jit
def _largest(x: tl.tensor, out: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> None:
    places = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    magnitudes = tl.abs(tl.load(x + places, places < count, 0).to(tl.float32))
    tl.atomic_max(out, tl.max(magnitudes.to(tl.int32, bitcast=True)), sem="relaxed")  # as bits, a NaN is the largest


@triton.jit
def _cast(
    x: tl.tensor,
    largest: tl.tensor,
    by_rows: tl.tensor,
    by_columns: tl.tensor,
    scale: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    padded_rows: tl.tensor,
    padded_columns: tl.tensor,
    LIMIT: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    down = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)[:, None]
    across = tl.program_id(1).to(tl.int64) * TILE + tl.arange(0, TILE)[None, :]
    top = tl.load(largest).to(tl.float32, bitcast=True)
    unit = tl.where(top < 1e-12, 1e-12, top) / LIMIT
    if tl.program_id(0) + tl.program_id(1) == 0:
        tl.store(scale, unit)
    values = tl.load(x + down * columns + across, (down < rows) & (across < columns), 0).to(tl.float32)
    small = (values * (1 / unit)).to(by_rows.dtype.element_ty)  # the cast saturates
    inside = (down < padded_rows) & (across < padded_columns)
    tl.store(by_rows + down * padded_columns + across, small, inside)
    tl.store(by_columns + across * padded_rows + down, small, inside)


def cast(x: torch.Tensor, dtype: torch.dtype, padded: tuple[int, int]) -> tuple[torch.Tensor, ...]:
    """The matrix and its transpose, both contiguous and padded with zeros, and what to multiply them by."""
    x, largest, scale = x.contiguous(), x.new_zeros((), dtype=torch.int32), x.new_empty((), dtype=torch.float32)
    by_rows, by_columns = x.new_empty(padded, dtype=dtype), x.new_empty(padded[::-1], dtype=dtype)
    _largest[(-(-x.numel() // _LINE),)](x, largest, x.numel(), _LINE, num_warps=8)
    grid = tuple(-(-size // _TILE) for size in padded)
    _cast[grid](x, largest, by_rows, by_columns, scale, *x.shape, *padded, torch.finfo(dtype).max, _TILE, num_warps=8)
    return by_rows, by_columns, scale


@triton.jit
def _add_product(
    out: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    scale_a: tl.tensor,
    scale_b: tl.tensor,
    down: tl.tensor,
    across: tl.tensor,
    depth: tl.tensor,
    TILE: tl.constexpr,
    BAND: tl.constexpr,
) -> None:
    # Neighbouring programs take a band of tiles column by column, so that their operands meet in the cache.
    band, place = tl.program_id(0) // (BAND * across), tl.program_id(0) % (BAND * across)
    height = tl.minimum(down - band * BAND, BAND)
    row, column = (band * BAND + place % height) * TILE, place // height * TILE
    sums = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, depth, TILE):
        sums = tl.dot(a.load([row, start]), b.load([column, start]).T, sums, max_num_imprecise_acc=128)
    out.atomic_add([row, column], sums * (tl.load(scale_a) * tl.load(scale_b)))  # no two programs meet


def can_add_product(out: torch.Tensor) -> bool:
    """It needs the copy engine of Hopper or newer, and that needs whole 16-byte words."""
    has_engine = out.is_cuda and torch.cuda.get_device_capability(out.device)[0] == 9
    return has_engine and out.data_ptr() % 16 == 0 and out.size(1) % 4 == 0


def add_product(out: torch.Tensor, a: torch.Tensor, b: torch.Tensor, *scales: torch.Tensor) -> None:
    """`out += a @ b.T`, times both scales."""
    down, across = (-(-size // _TILE) for size in out.shape)
    tiles = (TensorDescriptor.from_tensor(matrix, [_TILE, _TILE]) for matrix in (out, a, b))
    _add_product[(down * across,)](*tiles, *scales, down, across, a.size(1), _TILE, 8, num_warps=8, num_stages=3)
