"""Leaves to the optimizer's own kernel the passes over memory that Megatron makes around it.

Those are the division of the gradients by the step's tokens, the clipping, the cast of the master weights to 16 bits,
and the zeroing before the next step. Only the gradients' norm remains a pass of its own, as the update depends on it.
"""

from contextlib import ExitStack
from functools import partial
from typing import Any, Protocol
from unittest.mock import patch

import torch
from megatron.core.distributed import finalize_model_grads
from megatron.core.optimizer import clip_grads
from megatron.core.optimizer import optimizer as wrappers
from megatron.core.utils import get_model_config, unwrap_model

from pretrain_engine.runtime.optimizer_parts import owned_pieces, parts

_CLIP_EPSILON = 1e-6  # what Megatron adds to the norm that it divides by


class Update(Protocol):
    """What the inner optimizers' kernel does beside their step."""

    factor: torch.Tensor
    zeroes: bool
    weights: dict[torch.Tensor, tuple[torch.Tensor, int]]


class FoldedPasses:
    """Every rank must make it, around Megatron's optimizer as the trainer has left it.

    With `keeps_gradients`, they are there after a step as Megatron would have left them. Without `casts_weights`,
    Megatron goes on casting them.
    """

    def __init__(
        self, optimizer: Any, chunks: list[Any], update: Update, *, keeps_gradients: bool, casts_weights: bool
    ) -> None:
        self._optimizer = optimizer
        self._update = update
        self._megatrons_step = optimizer.step
        self._token_share = torch.ones_like(update.factor)
        self._zeroed: dict[Any, int] = {}  # the buffers that the last update has left empty, with their versions then
        optimizer.step = self._step

        pieces = list(owned_pieces(optimizer, unwrap_model(chunks)))
        self._buffers = [buffer for chunk in chunks for buffer in (*chunk.buffers, *chunk.expert_parallel_buffers)]
        config = get_model_config(chunks[0])
        # Of gradients in 16 bits, the optimizer gets copies.
        steps_on_the_buffers = chunks[0].ddp_config.grad_reduce_in_fp32 or config.params_dtype == torch.float32
        self._clips = not any(map(optimizer.has_grad_norm_group, wrappers.SEPARATE_GRAD_NORM_GROUPS))
        is_finalized_by_megatron = config.finalize_model_grads_func is finalize_model_grads
        if self._clips and steps_on_the_buffers and is_finalized_by_megatron:
            for chunk in chunks:
                chunk.scale_gradients = self._note_the_token_share

        # A replica that updates only a share of the weights would zero only that share.
        updated = sum(piece.master.numel() for piece in pieces)
        trained = sum(parameter.numel() for buffer in self._buffers for parameter in buffer.params)
        update.zeroes = steps_on_the_buffers and updated == trained and not keeps_gradients
        if update.zeroes:
            for buffer in self._buffers:
                buffer.reset = partial(self._reset, buffer, buffer.reset)

        self._casting = []
        if casts_weights:
            self._casting = [part for part in parts(optimizer) if isinstance(part, wrappers.MixedPrecisionOptimizer)]
            for piece in pieces:
                if piece.parameter.dtype != piece.master.dtype:
                    update.weights[piece.master] = piece.parameter, piece.span.start

    def _note_the_token_share(self, share: torch.Tensor) -> None:
        """Into a tensor that lasts, so that a CUDA graph's replay does the same."""
        self._token_share.copy_(share.reshape(()))

    @torch.no_grad()
    def _step(self) -> Any:
        self._update.factor.copy_(self._token_share)
        with ExitStack() as stack:
            if self._clips:
                stack.enter_context(patch.object(wrappers, "get_grad_norm_fp32", self._norm))
                stack.enter_context(patch.object(wrappers, "clip_grad_by_total_norm_fp32", self._clip))
            for part in self._casting:
                stack.enter_context(patch.object(part, "_copy_main_params_to_model_params", lambda: None))
            outcome = self._megatrons_step()
        has_updated = outcome[0]
        if not has_updated:  # a callback may read the gradients of a skipped step too
            for master in (master for part in parts(self._optimizer) for master in part.get_parameters()):
                if master.grad is not None:
                    master.grad.mul_(self._update.factor)
        elif self._update.zeroes:
            self._zeroed = {buffer: buffer.grad_data._version for buffer in self._buffers}
        return outcome

    def _norm(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        # Unless it has TE's kernel to clip with, Megatron waits for the device and returns a number.
        with patch.object(clip_grads, "multi_tensor_scale_tensor_impl", self._clip):
            norm: torch.Tensor = clip_grads.get_grad_norm_fp32(*args, **kwargs)
        return norm * self._token_share

    def _clip(self, _parameters: Any, max_norm: float, total_norm: torch.Tensor, **_: Any) -> None:
        """Each part of the optimizer comes here with the same norm."""
        share = (max_norm / (total_norm + _CLIP_EPSILON)).clamp(max=1)
        self._update.factor.copy_(self._token_share * share.reshape(()))

    def _reset(self, buffer: Any, zero: Any) -> None:
        """A backward pass between two steps, as in a graph's capture, shows in the buffer's version."""
        if self._zeroed.pop(buffer, None) != buffer.grad_data._version:
            zero()
