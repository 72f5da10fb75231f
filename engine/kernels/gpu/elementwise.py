"""SwiGLU and RoPE, in one pass each way."""

import torch
import triton
import triton.language as tl

_BLOCK = 2048


@triton.jit
def _swiglu(both: tl.tensor, weights: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, gates = columns < WIDTH, both + 2 * row * WIDTH + columns
    gate, linear = tl.load(gates, inside).to(tl.float32), tl.load(gates + WIDTH, inside).to(tl.float32)
    result = gate * tl.sigmoid(gate) * linear
    if weights is not None:
        result *= tl.load(weights + row).to(tl.float32)
    tl.store(out + row * WIDTH + columns, result, inside)


@triton.jit
def _swiglu_backward(
    both: tl.tensor,
    weights: tl.tensor,
    of_out: tl.tensor,
    of_both: tl.tensor,
    of_weights: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, places = columns < WIDTH, 2 * row * WIDTH + columns
    gate = tl.load(both + places, inside, 0).to(tl.float32)
    linear = tl.load(both + places + WIDTH, inside, 0).to(tl.float32)
    slope, opening = tl.load(of_out + row * WIDTH + columns, inside, 0).to(tl.float32), tl.sigmoid(gate)
    if weights is not None:
        tl.store(of_weights + row * tl.num_programs(1) + tl.program_id(1), tl.sum(slope * gate * opening * linear))
        slope *= tl.load(weights + row).to(tl.float32)
    tl.store(of_both + places, slope * linear * opening * (1 + gate * (1 - opening)), inside)
    tl.store(of_both + places + WIDTH, slope * gate * opening, inside)


def _rows_and_blocks(both: torch.Tensor) -> tuple[int, int]:
    return both.shape[:-1].numel(), -(-both.size(-1) // (2 * _BLOCK))


def swiglu(both: torch.Tensor, weights: torch.Tensor | None) -> torch.Tensor:
    out = both.new_empty(*both.shape[:-1], both.size(-1) // 2)
    weights = None if weights is None else weights.contiguous()
    _swiglu[_rows_and_blocks(both)](both.contiguous(), weights, out, out.size(-1), _BLOCK)
    return out


def swiglu_backward(
    both: torch.Tensor, weights: torch.Tensor | None, of_out: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor | None]:
    grid, of_both = _rows_and_blocks(both), both.new_empty(both.shape)
    weights, parts = (
        (None, None) if weights is None else (weights.contiguous(), both.new_empty(grid, dtype=torch.float))
    )
    _swiglu_backward[grid](both.contiguous(), weights, of_out.contiguous(), of_both, parts, of_out.size(-1), _BLOCK)
    return of_both, None if parts is None else parts.sum(1).view(both.shape[:-1])


@triton.jit
def _rope(
    x: tl.tensor,
    angles: tl.tensor,
    out: tl.tensor,
    by_position: tl.tensor,
    by_sample: tl.tensor,
    by_head: tl.tensor,
    scale: float,
    BACK: tl.constexpr,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    HALF_BLOCK: tl.constexpr,
) -> None:
    position, sample = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    heads, pairs = tl.arange(0, HEAD_BLOCK).to(tl.int64)[:, None], tl.arange(0, HALF_BLOCK)[None, :]
    inside = (heads < HEADS) & (pairs < HALF)
    source = x + position * by_position + sample * by_sample + heads * by_head + pairs
    first, second = tl.load(source, inside).to(tl.float32), tl.load(source + HALF, inside).to(tl.float32)
    own = angles + position * 2 * HALF + pairs
    early, late = tl.load(own, pairs < HALF, 0).to(tl.float32), tl.load(own + HALF, pairs < HALF, 0).to(tl.float32)
    into_first, into_second = -tl.sin(early), tl.sin(late)
    if BACK:
        into_first, into_second = into_second, into_first
    target = out + ((position * tl.num_programs(1) + sample) * HEADS + heads) * 2 * HALF + pairs
    tl.store(target, (first * tl.cos(early) + second * into_first) * scale, inside)
    tl.store(target + HALF, (second * tl.cos(late) + first * into_second) * scale, inside)


def rope(x: torch.Tensor, angles: torch.Tensor, scale: float, *, back: bool) -> torch.Tensor:
    """`x` is [sequence, batch, heads, head size], and `angles` [sequence, 1, 1, head size]. `back` is the gradient."""
    x, out = x if x.stride(3) == 1 else x.contiguous(), x.new_empty(x.shape)
    sizes = x.size(2), x.size(3) // 2
    warps = 1 << min(4, (sizes[0] * sizes[1] // 1025).bit_length())  # more numbers a thread would spill
    blocks = (1 << (size - 1).bit_length() for size in sizes)
    _rope[x.shape[:2]](
        x, angles.contiguous(), out, *x.stride()[:3], float(scale), back, *sizes, *blocks, num_warps=warps
    )
    return out
