"""Computes a matrix tile by tile, and writes it in FP8 in both layouts. `kernels/fp8_casts.py` explains the scale.

Magnitudes are compared by their bits, as integers. A NaN then beats every number, so it reaches the scale, and the
one atomic operation gives the same result in any order.
"""

import torch
import triton
import triton.language as tl

from pretrain_engine.kernels.triton import swiglu

_TILE = 64  # rows and columns. With 4 warps, that reaches 2.8 TB/s on an H100
_PROGRAMS = 512  # of the kernels that loop over tiles
_INFINITY = tl.constexpr(0x7F800000)
_ONE = tl.constexpr(127)  # the exponent's bits of 1.0


@triton.jit
def _computed(source, row, column, is_inside, FORMULA: tl.constexpr, WIDTH: tl.constexpr):
    """A tile, with zeros outside the matrix. SwiGLU's gradient has one in each half, and the others repeat theirs."""
    if FORMULA == "swiglu":
        gate, linear = swiglu.halves(source[0], row, column, is_inside, WIDTH)
        first = swiglu.activated(gate, linear)
        second = first
    elif FORMULA == "swiglu gradient":
        gate, linear = swiglu.halves(source[0], row, column, is_inside, WIDTH)
        incoming = tl.load(source[1] + row * WIDTH + column, is_inside, other=0.0).to(tl.float32)
        first, second = swiglu.gradients(gate, linear, incoming)
    else:
        first = tl.load(source[0] + row * WIDTH + column, is_inside, other=0.0).to(tl.float32)
        second = first
    return first, second


@triton.jit
def _place(down, across, rows, WIDTH: tl.constexpr, TILE: tl.constexpr):
    row = down.to(tl.int64) * TILE + tl.arange(0, TILE)[:, None]
    column = across * TILE + tl.arange(0, TILE)[None, :]
    return row, column, (row < rows) & (column < WIDTH)


@triton.jit
def _magnitude(x):
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def _scale(top, small, HEADROOM: tl.constexpr):
    """The least power of two that brings `top * 2**HEADROOM` into range, and its inverse. Both formats end at 1.75."""
    highest: tl.constexpr = 8 if small.dtype.element_ty == tl.float8e4nv else 15
    rounded_up = (tl.minimum(top, _INFINITY) + 0x1FFFFF) >> 23
    exponent = tl.maximum(rounded_up, _ONE - 40) - highest + HEADROOM
    scale = tl.where(top < _INFINITY, exponent << 23, _INFINITY | 0x400000)
    return scale.to(tl.float32, bitcast=True), ((-exponent + 2 * _ONE) << 23).to(tl.float32, bitcast=True)


@triton.jit
def _put(x, row, column, is_inside, small, transposed, padded_rows, PADDED_COLUMNS: tl.constexpr):
    x = x.to(small.dtype.element_ty)  # which saturates
    tl.store(small + row * PADDED_COLUMNS + column, x, is_inside)
    if transposed is not None:
        tl.store(transposed + tl.trans(column).to(tl.int64) * padded_rows + tl.trans(row), x.T, tl.trans(is_inside))


@triton.jit
def _find_tops(
    source,
    tops,
    overflow,
    rows,
    tiles,
    FORMULA: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
):
    """Each program's largest magnitude, in every STEP-th row of tiles."""
    across: tl.constexpr = (WIDTH + TILE - 1) // TILE
    top = tl.zeros((TILE, TILE), tl.int32)
    for each in range(tl.program_id(0), tiles, tl.num_programs(0)):
        tile = tl.cast(each, tl.int32)
        row, column, is_inside = _place(tile // across * STEP, tile % across, rows, WIDTH, TILE)
        first, second = _computed(source, row, column, is_inside, FORMULA, WIDTH)
        top = tl.maximum(top, tl.maximum(_magnitude(first), _magnitude(second)))
    tl.store(tops + tl.program_id(0), tl.max(top))
    if overflow is not None:
        tl.store(overflow, 0, tl.program_id(0) == 0)


@triton.jit(do_not_specialize=["top_count"])
def _cast(
    source,
    tops,
    overflow,
    small,
    transposed,
    scale_out,
    rows,
    padded_rows,
    top_count,
    FORMULA: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED_COLUMNS: tl.constexpr,
    TILE: tl.constexpr,
    PROGRAMS: tl.constexpr,
    HEADROOM: tl.constexpr,
):
    """Leaves in `overflow` the matrix's largest magnitude, if that does not fit the scale."""
    across: tl.constexpr = (WIDTH + TILE - 1) // TILE
    row, column, is_inside = _place(tl.program_id(0) // across, tl.program_id(0) % across, rows, WIDTH, TILE)
    found = tl.load(tops + tl.arange(0, PROGRAMS), tl.arange(0, PROGRAMS) < top_count, other=0)
    first, second = _computed(source, row, column, is_inside, FORMULA, WIDTH)
    scale, inverse = _scale(tl.max(found), small, HEADROOM)
    tl.store(scale_out, scale, tl.program_id(0) == 0)
    if overflow is not None:
        top = tl.max(tl.maximum(_magnitude(first), _magnitude(second)))
        needed, _ = _scale(top, small, 0)
        if _magnitude(needed) > _magnitude(scale):
            tl.atomic_max(overflow, top, sem="relaxed")
    _put(first * inverse, row, column, is_inside, small, transposed, padded_rows, PADDED_COLUMNS)
    if FORMULA == "swiglu gradient":
        _put(second * inverse, row, column + WIDTH, is_inside, small, transposed, padded_rows, PADDED_COLUMNS)


@triton.jit
def _cast_again(
    source,
    overflow,
    small,
    transposed,
    scale_out,
    rows,
    padded_rows,
    tiles,
    FORMULA: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED_COLUMNS: tl.constexpr,
    TILE: tl.constexpr,
):
    """After an overflow. The host cannot know of one without waiting, so it launches this always."""
    across: tl.constexpr = (WIDTH + TILE - 1) // TILE
    top = tl.load(overflow)
    if top > 0:
        scale, inverse = _scale(top, small, 0)
        tl.store(scale_out, scale, tl.program_id(0) == 0)
        for each in range(tl.program_id(0), tiles, tl.num_programs(0)):
            tile = tl.cast(each, tl.int32)
            row, column, is_inside = _place(tile // across, tile % across, rows, WIDTH, TILE)
            first, second = _computed(source, row, column, is_inside, FORMULA, WIDTH)
            _put(first * inverse, row, column, is_inside, small, transposed, padded_rows, PADDED_COLUMNS)
            if FORMULA == "swiglu gradient":
                _put(second * inverse, row, column + WIDTH, is_inside, small, transposed, padded_rows, PADDED_COLUMNS)


@triton.jit
def _cast_norm(
    x,
    means,
    factors,
    gain,
    bias,
    top,
    small,
    transposed,
    scale_out,
    rows,
    padded_rows,
    WIDTH: tl.constexpr,
    PADDED_COLUMNS: tl.constexpr,
    TILE: tl.constexpr,
    GAIN_OFFSET: tl.constexpr,
):
    across: tl.constexpr = (WIDTH + TILE - 1) // TILE
    row, column, is_inside = _place(tl.program_id(0) // across, tl.program_id(0) % across, rows, WIDTH, TILE)
    values = tl.load(x + row * WIDTH + column, is_inside).to(tl.float32)
    # As parts of a tile, these would be loaded once for each of its numbers.
    own_rows = tl.program_id(0) // across * TILE + tl.arange(0, TILE)
    own_columns = tl.program_id(0) % across * TILE + tl.arange(0, TILE)
    if means is not None:
        values -= tl.load(means + own_rows, own_rows < rows)[:, None]
    values *= tl.load(factors + own_rows, own_rows < rows)[:, None]
    values *= tl.load(gain + own_columns, own_columns < WIDTH).to(tl.float32)[None, :] + GAIN_OFFSET
    if bias is not None:
        values += tl.load(bias + own_columns, own_columns < WIDTH).to(tl.float32)[None, :]
    values = values.to(x.dtype.element_ty).to(tl.float32)  # so that it rounds as a norm and a cast after it do
    scale, inverse = _scale(_magnitude(tl.load(top)), small, 0)
    tl.store(scale_out, scale, tl.program_id(0) == 0)
    _put(values * inverse, row, column, is_inside, small, transposed, padded_rows, PADDED_COLUMNS)


def cast(formula: str, source: list[torch.Tensor], results: list[torch.Tensor], *, step: int, headroom: int) -> None:
    """Fills `results`: the matrix, its scale, and perhaps its transpose. All tensors are contiguous.

    The scale follows from every `step`-th row of tiles, with `headroom` powers of two to spare.
    """
    rows = len(source[0])
    width = source[0].size(1) // (1 if formula == "plain" else 2)
    down, across = triton.cdiv(rows, _TILE), triton.cdiv(width, _TILE)
    sizes = {"rows": rows, "FORMULA": formula, "WIDTH": width, "TILE": _TILE}
    outputs = _outputs(results)
    inputs = tuple(source)

    sampled = triton.cdiv(down, step) * across
    tops = source[0].new_empty(min(sampled, _PROGRAMS), dtype=torch.int32)
    overflow = None if step == 1 else tops.new_empty(())
    _find_tops[(len(tops),)](inputs, tops, overflow, tiles=sampled, STEP=step, **sizes)
    of_scale = {"top_count": len(tops), "PROGRAMS": _PROGRAMS, "HEADROOM": headroom}
    _cast[(down * across,)](inputs, tops, overflow, **of_scale, **outputs, **sizes)
    if overflow is not None:
        _cast_again[(min(down * across, _PROGRAMS),)](inputs, overflow, tiles=down * across, **outputs, **sizes)


def cast_norm(
    x: torch.Tensor,
    means: torch.Tensor | None,
    factors: torch.Tensor,
    gain: torch.Tensor,
    gain_offset: float,
    bias: torch.Tensor | None,
    top: torch.Tensor,
    results: list[torch.Tensor],
) -> None:
    """The same for `(x - means) * factors * (gain + gain_offset) + bias`, whose largest magnitude is `top`."""
    rows, width = x.shape
    grid = (triton.cdiv(rows, _TILE) * triton.cdiv(width, _TILE),)
    sizes = {"rows": rows, "WIDTH": width, "TILE": _TILE}
    _cast_norm[grid](x, means, factors, gain, bias, top, GAIN_OFFSET=gain_offset, **_outputs(results), **sizes)


def _outputs(results: list[torch.Tensor]) -> dict[str, object]:
    small, scale, *transposed = results
    return {
        "small": small,
        "scale_out": scale,
        "transposed": transposed[0] if transposed else None,
        "padded_rows": small.size(0),
        "PADDED_COLUMNS": small.size(1),
    }
