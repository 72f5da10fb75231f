"""The experts' GEMMs on rows that are sorted by expert, and the sorting itself.

`ends` says in int32 where each expert's rows end. It may lie on the host or on the device. On a GPU one call then
serves all experts, and nothing waits for the counts. For a CPU that call would itself be a loop.
"""

from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from pretrain_engine.kernels.accumulation import buffer_of, set_aside, sink_of, weight_of
from pretrain_engine.kernels.gemm import EXPERTS, product_into
from pretrain_engine.kernels.opaque import opaque
from pretrain_engine.runtime.fast_kernels import Kernel, serves

_WORTH_A_CALL = 2**22  # numbers in an expert's matrix: a further pass over fewer costs a GPU less than a call does


def is_one_call(weights: torch.Tensor) -> bool:
    has_whole_words = not (weights.size(1) % 8 or weights.size(2) % 8)  # the kernel wants rows of 16 bytes
    return not weights.is_cpu and has_whole_words and serves(Kernel.GROUPED_GEMM)


def _counts(ends: torch.Tensor) -> list[int]:
    return [end - start for start, end in pairwise([0, *ends.tolist()])]


@opaque(lambda x, matrices, ends: x.new_empty(len(x), matrices.size(2)))
def _grouped_product(x: torch.Tensor, matrices: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    if is_one_call(matrices) and len(x):
        return F.grouped_mm(x.contiguous(), matrices, offs=ends.to(x.device, non_blocking=True))
    counts = _counts(ends)
    out = x.new_empty(len(x), matrices.size(2), dtype=torch.float32)
    for part, rows, matrix in zip(out.split(counts), x.split(counts), matrices, strict=True):
        if len(rows):
            product_into(part, rows, matrix, EXPERTS)
    return out.to(x.dtype)


@opaque(lambda handle, gradient, x, ends, token: token.new_empty(()))
def _add_grouped_weight_gradient(
    handle: torch.Tensor, gradient: torch.Tensor, x: torch.Tensor, ends: torch.Tensor, token: torch.Tensor
) -> torch.Tensor:
    """Returns the token's gradient."""
    weights = weight_of(handle)
    buffer = buffer_of(weights)
    sums = torch.zeros_like(weights, dtype=torch.float32) if buffer is None else buffer
    prefers_a_loop = ends.is_cpu and weights[0].numel() >= _WORTH_A_CALL  # the grouped kernel cannot add
    if is_one_call(weights) and len(x) and not prefers_a_loop:
        ends = ends.to(x.device, non_blocking=True)
        products = F.grouped_mm(gradient.contiguous().T, x.contiguous(), offs=ends)
        is_idle = ends.diff(prepend=ends.new_zeros(1)) == 0
        sums += products.masked_fill_(is_idle.view(-1, 1, 1), 0)  # Blackwell's is reported to leave those unwritten
    else:
        counts = _counts(ends)
        for part, left, right in zip(sums, gradient.split(counts), x.split(counts), strict=True):
            if len(left):
                product_into(part, left.T, right, EXPERTS, add=True)
    if buffer is None:
        set_aside(weights, sums)
    return token.new_empty(())


class _GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, weights: torch.Tensor, ends: torch.Tensor, handle: Any, token: Any
    ) -> torch.Tensor:
        ctx.save_for_backward(None if handle is None else x, weights, ends, token)
        ctx.handle = handle
        return _grouped_product(x, weights.mT, ends)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        x, weights, ends, token = ctx.saved_tensors
        gradient = gradient.contiguous()
        grad_token = None
        if ctx.handle is not None:
            grad_token = _add_grouped_weight_gradient(ctx.handle, gradient, x, ends, token)
        return _grouped_product(gradient, weights, ends), None, None, None, grad_token


def grouped_linear(x: torch.Tensor, weights: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    """Each expert's rows times its `weights[expert].T`."""
    result: torch.Tensor = _GroupedLinear.apply(x, weights, ends, *sink_of(weights))
    return result


class _Spread(torch.autograd.Function):
    """Copies each token to its rows. Both passes gather, so neither needs atomic additions, whose order varies."""

    @staticmethod
    def forward(ctx: Any, tokens: torch.Tensor, sources: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(places)
        return F.embedding(sources, tokens)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        (places,) = ctx.saved_tensors
        return F.embedding(places, gradient).sum(1), None, None


class _Collect(torch.autograd.Function):
    """The reverse: adds up each token's rows."""

    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, sources: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(sources)
        return F.embedding(places, rows).sum(1)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        (sources,) = ctx.saved_tensors
        return F.embedding(sources, gradient), None, None


class SortedRoutes(NamedTuple):
    """A route is one of a token's chosen experts. Each has a row, and the rows go by expert."""

    order: torch.Tensor  # [rows]: each row's route
    places: torch.Tensor  # [tokens, topk]: each route's row
    counts: torch.Tensor  # [experts]: their rows

    def spread(self, tokens: torch.Tensor) -> Any:
        """From [tokens, hidden] to [rows, hidden]."""
        return _Spread.apply(tokens, self.order // self.places.size(1), self.places)

    def by_row(self, by_route: torch.Tensor) -> Any:
        """From [tokens, topk] to [rows]."""
        return _Spread.apply(by_route.reshape(-1, 1), self.order, self.places.view(-1, 1)).squeeze(1)

    def collect(self, rows: torch.Tensor) -> Any:
        """From [rows, hidden] to [tokens, hidden]."""
        return _Collect.apply(rows, self.order // self.places.size(1), self.places)


def sorted_routes(chosen: torch.Tensor, experts: int) -> SortedRoutes:
    """`chosen` is [tokens, topk]. All shapes are fixed, whatever the experts' loads are."""
    narrow = torch.int16 if experts < 2**15 else torch.int32  # a radix sort takes a pass for each byte
    in_order, order = chosen.flatten().to(narrow).sort(stable=True)
    starts = torch.searchsorted(in_order, torch.arange(experts + 1, device=chosen.device, dtype=narrow))
    places = torch.empty_like(order).scatter(0, order, torch.arange(len(order), device=order.device))
    return SortedRoutes(order, places.view(chosen.shape), starts[1:] - starts[:-1])
