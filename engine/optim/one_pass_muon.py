"""Muon's step through the Triton update."""

from typing import Any

import torch

from pretrain_engine.kernels.one_pass_adamw import step_adamw
from pretrain_engine.kernels.triton.update import OnePass, Piece
from pretrain_engine.optim.hidden_matrices import Box
from pretrain_engine.optim.matrix_exchange import Spans
from pretrain_engine.optim.muon_step import MuonBesideAdamW


class OnePassMuon(MuonBesideAdamW):
    """Each launch takes all boxes of a round."""

    def __init__(self, *arguments: Any, nesterov: bool, one_pass: OnePass) -> None:
        super().__init__(*arguments, nesterov=nesterov)
        self._one_pass = one_pass

    def _directions(self, boxes: Spans, directions: torch.Tensor) -> None:
        pieces = [_piece(box, span, self._momentum_of(box)) for box, span in boxes]
        self._one_pass.muon_momentum(pieces, directions, self._momentum, nesterov=self._nesterov)

    def _descend(self, boxes: Spans, updates: torch.Tensor) -> None:
        for group, its_boxes in self._by_group(boxes):
            self._one_pass.muon_step([_piece(box, span) for box, span in its_boxes], updates, group)

    def _step_the_rest(self) -> None:
        step_adamw(self, self._one_pass.adamw, lambda master, _kind: torch.zeros_like(master))


def _piece(box: Box, span: slice, momentum: torch.Tensor | None = None) -> Piece:
    return Piece(box.master, box.span.start, span.stop - span.start, momentum, offset=span.start)
