"""An optimizer's moments as a checkpoint holds them: plain values, in FP32 or BF16.

Transformer Engine's AdamW keeps an FP16 moment beside a scale of that rank's own.
"""

from typing import Any

import torch

from pretrain_engine.runtime.optimizer_parts import Owned


def _is_scaled(piece: Owned, kind: str) -> bool:
    return bool(getattr(piece.inner, f"{kind}_dtype", None) == torch.float16)


def stored(piece: Owned, kind: str) -> torch.Tensor:
    inner: Any = piece.inner
    if _is_scaled(piece, kind):  # on the host, or the device would hold them all in FP32 after all
        unscaled: torch.Tensor = inner.get_unscaled_state(piece.master, kind)
        return unscaled.cpu()
    moment: torch.Tensor = inner.state[piece.master][kind]
    return moment


def room_for(piece: Owned, kind: str) -> torch.Tensor:
    """Where to read a moment to. Then call `take`."""
    inner: Any = piece.inner
    state = inner.state[piece.master]
    if hasattr(inner, "initialize_state"):  # TE's
        if not state:
            inner.initialize_state(piece.master, False)
    elif hasattr(inner, "new_moment"):
        state[kind] = inner.new_moment(piece.master, kind)
    else:
        state[kind] = torch.zeros_like(piece.master)
    moment: torch.Tensor = state[kind]
    return torch.zeros_like(piece.master, device="cpu") if _is_scaled(piece, kind) else moment


def take(piece: Owned, kind: str, moment: torch.Tensor) -> None:
    inner: Any = piece.inner
    if _is_scaled(piece, kind):
        inner.set_scaled_state(piece.master, kind, moment)
