"""An optimizer's update in one pass over memory: it scales the gradient, steps, casts the weight and zeroes.

One launch takes many tensors, whose addresses lie in a table on the device. Muon's iteration comes between its
momentum and its step, so those are two kernels.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from pretrain_engine.runtime.device import triton_is_interpreted

_BLOCK = 2**15 if triton_is_interpreted() else 2048  # the interpreter's time goes by the programs, not by their size
_WARPS = 8
_TYPES = {None: None, torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}
# The columns of a table. The last five are addresses.
_FIRST_PROGRAM, _SIZE, _OFFSET, _MASTER, _GRAD, _WEIGHT, _MEAN, _SQUARE = map(tl.constexpr, range(8))
_COLUMNS = tl.constexpr(8)


@triton.jit
def _place(table, rows_of_programs, BLOCK: tl.constexpr, ALIGNED: tl.constexpr):
    """This program's row of the table, its numbers' places in that row's tensors, and which of those exist."""
    row = table + tl.load(rows_of_programs + tl.program_id(0)) * _COLUMNS
    at = (tl.program_id(0) - tl.load(row + _FIRST_PROGRAM)) * BLOCK + tl.arange(0, BLOCK)
    return row, at, at < _count(row + _SIZE, ALIGNED)


@triton.jit
def _count(entry, ALIGNED: tl.constexpr):
    count = tl.load(entry)
    if ALIGNED:
        count = tl.multiple_of(count, 8)
    return count


@triton.jit
def _tensor(entry, TYPE: tl.constexpr, ALIGNED: tl.constexpr):
    address = tl.load(entry).to(tl.pointer_type(TYPE))
    if ALIGNED:
        address = tl.multiple_of(address, 16)
    return address


@triton.jit
def _put_grad(grads, grad, exists, ZEROES: tl.constexpr):
    if ZEROES:
        # A zero does not depend on the load, so another thread might otherwise write it first.
        tl.debug_barrier()
        grad = tl.zeros_like(grad)
    tl.store(grads, grad, exists)


@triton.jit
def _adamw(
    table,
    rows_of_programs,
    factor,
    decay,
    step_size,
    mean_share,
    beta2,
    square_share,
    root_correction,
    eps,
    MEAN: tl.constexpr,
    SQUARE: tl.constexpr,
    ZEROES: tl.constexpr,
    WEIGHT: tl.constexpr,
    BLOCK: tl.constexpr,
    ALIGNED: tl.constexpr,
):
    row, at, exists = _place(table, rows_of_programs, BLOCK, ALIGNED)
    grads = _tensor(row + _GRAD, tl.float32, ALIGNED) + at
    masters = _tensor(row + _MASTER, tl.float32, ALIGNED) + at
    means = _tensor(row + _MEAN, MEAN, ALIGNED) + at
    squares = _tensor(row + _SQUARE, SQUARE, ALIGNED) + at
    # All loads come before the first store, which the compiler could not move them past.
    if WEIGHT is not None:
        weights = _tensor(row + _WEIGHT, WEIGHT, ALIGNED) + at
    grad = tl.load(grads, exists) * tl.load(factor)
    master = tl.load(masters, exists)
    mean = tl.load(means, exists).to(tl.float32)
    square = tl.load(squares, exists).to(tl.float32)

    mean += mean_share * (grad - mean)
    square = beta2 * square + square_share * grad * grad
    master -= decay * master
    master -= tl.div_rn(step_size * mean, tl.sqrt_rn(square) * root_correction + eps)

    tl.store(means, mean, exists)
    tl.store(squares, square, exists)
    tl.store(masters, master, exists)
    if WEIGHT is not None:
        tl.store(weights, master, exists)
    _put_grad(grads, grad, exists, ZEROES)


@triton.jit
def _muon_momentum(
    table,
    rows_of_programs,
    factor,
    directions,
    grad_share,
    NESTEROV: tl.constexpr,
    ZEROES: tl.constexpr,
    WEIGHT: tl.constexpr,
    BLOCK: tl.constexpr,
    ALIGNED: tl.constexpr,
):
    row, at, exists = _place(table, rows_of_programs, BLOCK, ALIGNED)
    grads = _tensor(row + _GRAD, tl.float32, ALIGNED) + at
    means = _tensor(row + _MEAN, tl.float32, ALIGNED) + at
    directions += _count(row + _OFFSET, ALIGNED)
    grad = tl.load(grads, exists) * tl.load(factor)
    mean = tl.load(means, exists)

    mean += grad_share * (grad - mean)
    direction = mean
    if NESTEROV:
        direction = mean + grad_share * (grad - mean)

    tl.store(means, mean, exists)
    tl.store(directions + at, direction, exists)
    _put_grad(grads, grad, exists, ZEROES)


@triton.jit
def _muon_step(
    table, rows_of_programs, updates, decay, lr, WEIGHT: tl.constexpr, BLOCK: tl.constexpr, ALIGNED: tl.constexpr
):
    row, at, exists = _place(table, rows_of_programs, BLOCK, ALIGNED)
    masters = _tensor(row + _MASTER, tl.float32, ALIGNED) + at
    if WEIGHT is not None:
        weights = _tensor(row + _WEIGHT, WEIGHT, ALIGNED) + at
    update = tl.load(updates + _count(row + _OFFSET, ALIGNED) + at, exists).to(tl.float32)
    master = tl.load(masters, exists)

    master -= decay * master
    master -= lr * update

    tl.store(masters, master, exists)
    if WEIGHT is not None:
        tl.store(weights, master, exists)


class Piece(NamedTuple):
    """A run of an FP32 master weight's numbers, with the moments of just those. All tensors are contiguous."""

    master: torch.Tensor
    start: int
    size: int
    mean: torch.Tensor | None = None
    square: torch.Tensor | None = None
    offset: int = 0  # for Muon: of its numbers in the flat tensor of directions or updates


type _Rows = list[tuple[int, ...]]


class OnePass:
    """Launches the kernels. As it is made, it only steps; its attributes ask for the rest."""

    def __init__(self, device: Any) -> None:
        self.factor = torch.ones((), device=device)  # multiplies each gradient
        self.zeroes = False  # the gradients are left as zeros, and not as they were multiplied
        self.weights: dict[torch.Tensor, tuple[torch.Tensor, int]] = {}  # each master's 16-bit weight, and its start
        self._tables: dict[Any, tuple[_Rows, torch.Tensor, torch.Tensor]] = {}

    def adamw(self, pieces: list[Piece], group: Mapping[str, Any], step: int) -> None:
        """`group` has torch's settings, and `step` counts from 1. The moments of one kind have one type."""
        mean, square = pieces[0].mean, pieces[0].square
        assert mean is not None and square is not None
        beta1, beta2 = map(float, group["betas"])
        self._launch(
            _adamw,
            pieces,
            factor=self.factor,
            decay=float(group["lr"] * group["weight_decay"]),
            step_size=float(group["lr"] / (1 - beta1**step)),
            mean_share=1 - beta1,
            beta2=beta2,
            square_share=1 - beta2,
            root_correction=1 / math.sqrt(1 - beta2**step),
            eps=float(group["eps"]),
            MEAN=_TYPES[mean.dtype],
            SQUARE=_TYPES[square.dtype],
            ZEROES=self.zeroes,
        )

    def muon_momentum(self, pieces: list[Piece], directions: torch.Tensor, momentum: float, *, nesterov: bool) -> None:
        """Moves the means, and writes what is to be orthogonalised."""
        options = {"grad_share": 1.0 - momentum, "NESTEROV": nesterov, "ZEROES": self.zeroes}
        self._launch(_muon_momentum, pieces, factor=self.factor, directions=directions, **options)

    def muon_step(self, pieces: list[Piece], updates: torch.Tensor, group: Mapping[str, Any]) -> None:
        lr = float(group["lr"])
        self._launch(_muon_step, pieces, updates=updates, decay=lr * group["weight_decay"], lr=lr)

    def _launch(self, kernel: Any, pieces: list[Piece], **arguments: Any) -> None:
        for kind, rows in self._rows_by_kind(pieces).items():
            weight_type, is_aligned = kind
            table, rows_of_programs = self._table((kernel, id(pieces[0].master), pieces[0].start, kind), rows)
            kernel[(len(rows_of_programs),)](
                table,
                rows_of_programs,
                **arguments,
                WEIGHT=_TYPES[weight_type],
                BLOCK=_BLOCK,
                ALIGNED=is_aligned,
                num_warps=_WARPS,
                enable_fp_fusion=False,  # so that every variant of a kernel rounds alike
            )

    def _rows_by_kind(self, pieces: Iterable[Piece]) -> dict[tuple[torch.dtype | None, bool], _Rows]:
        """Tensors that allow loads of 16 bytes have a launch of their own. Addresses are read anew in each step."""
        by_kind: dict[tuple[torch.dtype | None, bool], _Rows] = defaultdict(list)
        for master, start, size, mean, square, offset in pieces:
            weight, weight_start = self.weights.get(master, (None, 0))
            addresses = (
                _address(master, start),
                _address(master.grad, start),
                _address(weight, weight_start + start),
                _address(mean),
                _address(square),
            )
            is_aligned = math.gcd(*addresses, 2 * size, 2 * offset, 16) == 16
            if size:
                by_kind[None if weight is None else weight.dtype, is_aligned].append((size, offset, *addresses))
        return by_kind

    def _table(self, launch: Any, rows: _Rows) -> tuple[torch.Tensor, torch.Tensor]:
        """It is sent to the device only when an address has changed, since the host waits for that."""
        if launch not in self._tables or self._tables[launch][0] != rows:
            entries = torch.tensor(rows, dtype=torch.int64, device="cpu")
            programs = (entries[:, 0] + _BLOCK - 1) // _BLOCK
            table = torch.column_stack([programs.cumsum(0) - programs, entries])
            rows_of_programs = torch.repeat_interleave(programs).int()
            self._tables[launch] = rows, table.to(self.factor.device), rows_of_programs.to(self.factor.device)
        return self._tables[launch][1:]


def _address(tensor: torch.Tensor | None, start: int = 0) -> int:
    return 0 if tensor is None else tensor.data_ptr() + start * tensor.itemsize
