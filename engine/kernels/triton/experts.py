"""The gradients of the experts' weights and biases, from rows that are sorted by expert.

`ends` lies on the device, and says where each expert's rows end. One program owns each piece of a result, so the order
of the additions is fixed.
"""

import torch
import triton
import triton.language as tl

_TILE = 128  # two programs then share a multiprocessor, and one multiplies while the other adds to the buffer
_ROW_BYTES = 128  # of a column, in one step: 64 rows in 16 bits
_SUM_ROWS = 128
_SUM_COLUMNS = 64


@triton.jit
def _span(ends, expert):
    return tl.load(ends + expert - 1, expert > 0, other=0), tl.load(ends + expert)


@triton.jit
def _add_into(matrix, values, rows, columns, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    at = matrix + rows[:, None] * COLUMNS + columns[None, :]
    is_inside = (rows[:, None] < ROWS) & (columns[None, :] < COLUMNS)
    tl.store(at, tl.load(at, is_inside) + values, is_inside)


@triton.jit
def _add_products(
    sums, left, right, ends, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, TILE: tl.constexpr, ROWS: tl.constexpr
):
    """An expert's programs run side by side, so its rows come from the memory once, and then from the cache."""
    expert = tl.program_id(2)
    start, end = _span(ends, expert)
    if start < end:
        outputs = tl.program_id(1) * TILE + tl.arange(0, TILE)
        inputs = tl.program_id(0) * TILE + tl.arange(0, TILE)
        is_output = outputs < OUTPUTS
        is_input = inputs < INPUTS
        row = tl.arange(0, ROWS)[:, None]
        left += start.to(tl.int64) * OUTPUTS
        right += start.to(tl.int64) * INPUTS
        total = tl.zeros((TILE, TILE), tl.float32)
        for first in range(start, end, ROWS):
            is_row = row < end - first
            gradient = tl.load(left + row * OUTPUTS + outputs[None, :], is_row & is_output[None, :], other=0.0)
            x = tl.load(right + row * INPUTS + inputs[None, :], is_row & is_input[None, :], other=0.0)
            total = tl.dot(tl.trans(gradient), x, total, input_precision="ieee")
            left += ROWS * OUTPUTS
            right += ROWS * INPUTS
        # In halves, for which the registers have room.
        first_half, second_half = total.reshape(TILE, 2, TILE // 2).permute(0, 2, 1).split()
        matrix = sums + expert.to(tl.int64) * OUTPUTS * INPUTS
        columns = tl.program_id(0) * TILE + tl.arange(0, TILE // 2)
        _add_into(matrix, first_half, outputs, columns, OUTPUTS, INPUTS)
        _add_into(matrix, second_half, outputs, columns + TILE // 2, OUTPUTS, INPUTS)


def add_weight_gradients(sums: torch.Tensor, gradient: torch.Tensor, x: torch.Tensor, ends: torch.Tensor) -> None:
    """`sums[expert] += gradient[its rows].T @ x[its rows]`. All are contiguous, and `sums` is in FP32."""
    experts, outputs, inputs = sums.shape
    grid = (triton.cdiv(inputs, _TILE), triton.cdiv(outputs, _TILE), experts)
    rows = _ROW_BYTES // x.element_size()
    _add_products[grid](sums, gradient, x, ends, outputs, inputs, _TILE, rows, num_warps=8, num_stages=3)


@triton.jit
def _sum_rows(sums, rows, factors, ends, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    expert = tl.program_id(1)
    start, end = _span(ends, expert)
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(start, end, ROWS):
        row = (first + tl.arange(0, ROWS)[:, None]).to(tl.int64)
        values = tl.load(rows + row * WIDTH + columns[None, :], (row < end) & (columns[None, :] < WIDTH), other=0.0)
        values = values.to(tl.float32)
        if factors is not None:
            values *= tl.load(factors + row, row < end, other=0.0).to(tl.float32)
        total += values
    tl.store(sums + expert * WIDTH + columns, tl.sum(total, 0), columns < WIDTH)


def sums_by_expert(rows: torch.Tensor, factors: torch.Tensor | None, ends: torch.Tensor) -> torch.Tensor:
    """[experts, width] in FP32. The arguments are contiguous."""
    width = rows.size(1)
    sums = rows.new_empty(len(ends), width, dtype=torch.float32)
    grid = (triton.cdiv(width, _SUM_COLUMNS), len(ends))
    _sum_rows[grid](sums, rows, factors, ends, width, _SUM_ROWS, _SUM_COLUMNS, num_warps=8)
    return sums
