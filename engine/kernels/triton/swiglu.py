"""SwiGLU and its gradient, each in one pass over memory.

The compiler makes the gradient's two halves by a `cat`, for which it reads the inputs twice.
"""

import torch
import triton
import triton.language as tl

_TILE = 2048  # numbers of the result that a program holds
_WIDEST = 256


@triton.jit
def halves(both, row, column, is_inside, WIDTH: tl.constexpr):
    """A tile of the gates, and the same tile of the linear parts."""
    at = both + row * (2 * WIDTH) + column
    return tl.load(at, is_inside, other=0.0).to(tl.float32), tl.load(at + WIDTH, is_inside, other=0.0).to(tl.float32)


@triton.jit
def activated(gate, linear):
    return gate * tl.sigmoid(gate) * linear


@triton.jit
def gradients(gate, linear, incoming):
    """Of the gates and of the linear parts."""
    sigmoid = tl.sigmoid(gate)
    shared = incoming * sigmoid
    return shared * linear * (1 + gate * (1 - sigmoid)), shared * gate


@triton.jit
def _own_tile(rows, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    across: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    place = tl.program_id(0) % across
    row = (tl.program_id(0) // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = place * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return row, column, place, (row < rows) & (column < WIDTH)


# The experts' number of rows changes with every call, and must not have a kernel built again.
@triton.jit(do_not_specialize=["rows"])
def _swiglu(both, weights, result, rows, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    row, column, _, is_inside = _own_tile(rows, WIDTH, ROWS, COLUMNS)
    gate, linear = halves(both, row, column, is_inside, WIDTH)
    values = activated(gate, linear)
    if weights is not None:
        values *= tl.load(weights + row, row < rows, other=0.0).to(tl.float32)
    tl.store(result + row * WIDTH + column, values, is_inside)


@triton.jit(do_not_specialize=["rows"])
def _swiglu_gradient(
    both, weights, gradient, grad_both, sums, rows, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    row, column, place, is_inside = _own_tile(rows, WIDTH, ROWS, COLUMNS)
    gate, linear = halves(both, row, column, is_inside, WIDTH)
    incoming = tl.load(gradient + row * WIDTH + column, is_inside, other=0.0).to(tl.float32)
    if weights is not None:
        of_weights = tl.sum(activated(gate, linear) * incoming, 1, keep_dims=True)
        tl.store(sums + place.to(tl.int64) * rows + row, of_weights, row < rows)
        incoming *= tl.load(weights + row, row < rows, other=0.0).to(tl.float32)
    of_gate, of_linear = gradients(gate, linear, incoming)
    at = grad_both + row * (2 * WIDTH) + column
    tl.store(at, of_gate, is_inside)
    tl.store(at + WIDTH, of_linear, is_inside)


def _tiling(both: torch.Tensor) -> tuple[int, int, dict[str, int]]:
    """The number of tiles down and across, and the kernels' sizes."""
    rows, width = len(both), both.size(1) // 2
    columns = min(_WIDEST, triton.next_power_of_2(width))
    sizes = {"rows": rows, "WIDTH": width, "ROWS": _TILE // columns, "COLUMNS": columns}
    return triton.cdiv(rows, sizes["ROWS"]), triton.cdiv(width, columns), sizes


def swiglu(both: torch.Tensor, weights: torch.Tensor | None) -> torch.Tensor:
    """Of a contiguous matrix. `weights` has a factor for each row."""
    down, across, sizes = _tiling(both)
    result = both.new_empty(len(both), both.size(1) // 2)
    _swiglu[(down * across,)](both, weights, result, **sizes)
    return result


def swiglu_gradients(both: torch.Tensor, weights: torch.Tensor | None, gradient: torch.Tensor) -> list[torch.Tensor]:
    """Of `both`, and of the weights if there are any."""
    down, across, sizes = _tiling(both)
    grad_both = torch.empty_like(both)
    sums = None if weights is None else both.new_empty(across, len(both), dtype=torch.float32)
    _swiglu_gradient[(down * across,)](both, weights, gradient, grad_both, sums, **sizes)
    return [grad_both] if sums is None else [grad_both, sums.sum(0)]
