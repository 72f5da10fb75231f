"""PyTorch's fused AdamW in place of the optimizer that Megatron chose by what happens to import."""

import weakref
from typing import Any

import torch
from torch.optim.adamw import adamw

from pretrain_engine.runtime.optimizer_parts import parts

_MOMENTS = ("exp_avg", "exp_avg_sq")
_PASSING = 2**24  # numbers of each offloaded moment that are on the device at once


class OffloadedAdamW(torch.optim.AdamW):
    """The moments stay in host memory, and pass through the device in pieces, so the result is the same.

    Megatron's own offloading updates on the CPU, with other rounding, from a second copy of the weights.
    """

    def __init__(self, groups: Any) -> None:
        super().__init__(groups, fused=True)
        masters = [master for group in self.param_groups for master in group["params"]]
        sizes = [master.numel() for master in masters]
        moments = torch.zeros(len(_MOMENTS), sum(sizes), device="cpu")
        self._on_host = dict(zip(masters, moments.split(sizes, 1), strict=False))
        if any(master.is_cuda for master in masters):  # torch's own pinned memory comes in powers of two
            driver: Any = torch.cuda.cudart()
            torch.cuda.check_error(driver.cudaHostRegister(moments.data_ptr(), moments.nbytes, 0))
            weakref.finalize(self, lambda: driver.cudaHostUnregister(moments.data_ptr())).atexit = False

    def new_moment(self, master: torch.Tensor, kind: str) -> torch.Tensor:
        return self._on_host[master][_MOMENTS.index(kind)].view(master.shape)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for master in group["params"]:
                if master.grad is not None:
                    self._update(master, master.grad, group)
        if torch.cuda.is_available():
            torch.cuda.current_stream().synchronize()  # a checkpoint reads the moments from the host

    def _update(self, master: torch.Tensor, gradient: torch.Tensor, group: dict[str, Any]) -> None:
        if not (state := self.state[master]):
            state |= {kind: self.new_moment(master, kind) for kind in _MOMENTS} | {"step": master.new_zeros(())}
        options = {name: group[name] for name in ("lr", "weight_decay", "eps", "amsgrad", "maximize")}
        options |= dict(zip(("beta1", "beta2"), group["betas"], strict=True))
        pieces = (each.view(-1).split(_PASSING) for each in (master, gradient, *(state[kind] for kind in _MOMENTS)))
        for weights, slopes, *kept in zip(*pieces, strict=True):
            mean, square = (each.to(master.device, non_blocking=True, copy=True) for each in kept)
            adamw([weights], [slopes], [mean], [square], [], [state["step"].clone()], fused=True, **options)
            for on_host, moment in zip(kept, (mean, square), strict=True):
                on_host.copy_(moment, non_blocking=True)
        state["step"] += 1


def use_fused_adamw(optimizer: Any, *, offloads: bool) -> None:
    for part in parts(optimizer):
        groups = [group | {"fused": True, "foreach": None} for group in part.optimizer.param_groups]
        part.optimizer = OffloadedAdamW(groups) if offloads else torch.optim.AdamW(groups, fused=True)
