"""A fused AdamW in place of the optimizer that Megatron chose by what happens to import."""

import weakref
from typing import Any

import torch
from torch.optim.adamw import adamw

from pretrain_engine.kernels import gpu
from pretrain_engine.kernels.gpu import adamw as fused
from pretrain_engine.runtime.optimizer_parts import owned_pieces, parts
from pretrain_engine.runtime.patches.shortcuts import leave_weights_to_the_optimizer

_MOMENTS = ("exp_avg", "exp_avg_sq")
_PASSING = 2**24  # numbers of each offloaded moment that are on the device at once


class AdamW(torch.optim.AdamW):
    """torch's formula and state. It also writes `copies`, the 16-bit weights of its FP32 ones.

    With `offloads`, the moments stay in host memory, and pass through the device in pieces. The result is the same.
    """

    def __init__(self, groups: Any, copies: dict[torch.Tensor, torch.Tensor], *, offloads: bool) -> None:
        super().__init__(groups)
        self._copies, self._on_host = copies, {}
        masters = [master for group in self.param_groups for master in group["params"]]
        if offloads and (sizes := [master.numel() for master in masters]):
            moments = torch.zeros(len(_MOMENTS), sum(sizes), device="cpu")
            self._on_host = dict(zip(masters, moments.split(sizes, 1), strict=True))
            if masters[0].is_cuda:  # torch's own pinned memory comes in powers of two
                driver: Any = torch.cuda.cudart()
                torch.cuda.check_error(driver.cudaHostRegister(moments.data_ptr(), moments.nbytes, 0))
                weakref.finalize(self, lambda: driver.cudaHostUnregister(moments.data_ptr())).atexit = False

    def new_moment(self, master: torch.Tensor, kind: str) -> torch.Tensor:
        if master in self._on_host:
            return self._on_host[master][_MOMENTS.index(kind)].view(master.shape)
        return torch.zeros_like(master)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for master in group["params"]:
                if master.grad is not None and master.numel():
                    self._update(master, master.grad, group)
        if self._on_host and torch.cuda.is_available():
            torch.cuda.current_stream().synchronize()  # a checkpoint reads the moments from the host

    def _update(self, master: torch.Tensor, gradient: torch.Tensor, group: dict[str, Any]) -> None:
        if not (state := self.state[master]):
            state |= {kind: self.new_moment(master, kind) for kind in _MOMENTS} | {
                "step": torch.zeros((), device="cpu")
            }
        step, copy = int(state["step"].add_(1)), self._copies.get(master)
        tensors = [each.view(-1) for each in (master, gradient, *(state[kind] for kind in _MOMENTS))]
        if not self._on_host:
            _update(tensors, copy, group, step)
            return
        for start in range(0, master.numel(), _PASSING):
            piece = [each[start : start + _PASSING] for each in tensors]
            moments = [each.to(master.device, non_blocking=True, copy=True) for each in piece[2:]]
            _update(piece[:2] + moments, None if copy is None else copy[start : start + _PASSING], group, step)
            for kept, moment in zip(piece[2:], moments, strict=True):
                kept.copy_(moment, non_blocking=True)


def _update(tensors: list[torch.Tensor], copy: torch.Tensor | None, group: dict[str, Any], step: int) -> None:
    weight, gradient, mean, square = tensors
    if gpu.serves(weight):
        fused.update(tensors, copy, group, step)
        return
    options = {name: group[name] for name in ("lr", "weight_decay", "eps", "amsgrad", "maximize")}
    options |= dict(zip(("beta1", "beta2"), group["betas"], strict=True))
    adamw([weight], [gradient], [mean], [square], [], [weight.new_full((), step - 1)], fused=True, **options)
    if copy is not None:
        copy.copy_(weight)


def use_fused_adamw(optimizer: Any, models: list[torch.nn.Module], *, offloads: bool) -> None:
    copies = {
        piece.master: piece.parameter.detach().view(-1)[piece.span]
        for piece in owned_pieces(optimizer, models)
        if piece.master.dtype != piece.parameter.dtype
    }
    for part in parts(optimizer):
        part.optimizer = AdamW([dict(group) for group in part.optimizer.param_groups], copies, offloads=offloads)
        leave_weights_to_the_optimizer(part)
