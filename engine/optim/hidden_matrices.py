"""The matrices that Muon updates, whole, and the boxes of them that this rank's optimizer holds.

Both come from the model's description for checkpoints, so they are right however tp, ep and the distributed optimizer
have cut a matrix.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from pretrain_engine.config.errors import ConfigError, Problem
from pretrain_engine.models.stock import mixers_of
from pretrain_engine.optim.base import Setup
from pretrain_engine.runtime.parameter_names import parameter_names
from pretrain_engine.runtime.shards import entries_by_tensor, shards_of
from pretrain_engine.runtime.spans import Placed, place

type Triple = tuple[int, ...]  # along a stack, its rows and its columns

_NOT_HIDDEN = ("embedding", "output_layer", "router")


class Form(NamedTuple):
    """A matrix's rows are `repeats` times those `parts`, such as each key head's queries, key and value."""

    stacked: int  # above 1 only where a user's model keeps its experts in one tensor
    repeats: int
    parts: tuple[int, ...]
    columns: int

    @property
    def shape(self) -> Triple:
        return self.stacked, self.repeats * sum(self.parts), self.columns

    @property
    def work(self) -> int:
        """Of its Newton-Schulz steps, in proportion."""
        sides = [sorted((self.repeats * rows, self.columns)) for rows in self.parts]
        return self.stacked * sum(short * short * (2 * long + short) for short, long in sides)


@dataclass(frozen=True, order=True)
class Matrix:
    is_expert: bool
    form: Form
    key: str
    index: tuple[int, ...]  # its layer and its expert, where the key has those axes


@dataclass(frozen=True)
class Box:
    matrix: Matrix
    corner: Triple
    size: Triple
    master: torch.Tensor
    span: slice  # of the flattened master


def hidden_matrices(setup: Setup, split: Collection[str]) -> tuple[list[Matrix], list[Box]]:
    """All that this rank's modules hold some of, sorted, and the boxes among `setup`'s pieces."""
    entries = entries_by_tensor(setup.models)
    of_fused = _parts_of_fused(setup, split)
    hidden = dict(_hidden_weights(setup.models))

    def matrix_of(weight: torch.Tensor, shard: Any) -> Matrix:
        lead = shard.prepend_axis_num
        count, rows, columns = _triple(shard.global_shape[lead:], 1)
        parts = of_fused.get(weight, (rows,))
        if "gate_up" in split and setup.models[0].config.gated_linear_unit and "linear_fc1" in hidden[weight]:
            parts = (rows // 2, rows // 2)
        if rows % sum(parts):  # a user's module, which only has the same name
            parts = (rows,)
        form = Form(count, rows // sum(parts), parts, columns)
        return Matrix(".experts." in hidden[weight], form, shard.key, tuple(map(int, shard.global_offset[:lead])))

    matrices = {matrix_of(weight, shard) for weight in hidden for shard in shards_of(entries[weight])}
    boxes = []
    for placed in place([piece for piece in setup.pieces if piece.parameter in hidden], entries):
        for shard, span in _boxes_of(placed):
            corner = _triple(shard.global_offset[shard.prepend_axis_num :], 0)
            matrix = matrix_of(placed.piece.parameter, shard)
            boxes.append(Box(matrix, corner, _triple(shard.local_shape, 1), placed.piece.master, span))
    return sorted(matrices), boxes


def _triple(numbers: Any, filler: int) -> Triple:
    return (filler, *map(int, numbers))[-3:]


def _boxes_of(placed: Placed) -> list[tuple[Any, slice]]:
    if placed.boxes is None:
        cause = f"The model's sharded_state_dict rearranges {placed.entry.key}, so Muon cannot put it together."
        raise ConfigError(Problem(cause, "Split it by rows only, or use optimizer='adam'.", keywords=["optimizer"]))
    return placed.boxes


def _hidden_weights(models: list[Any]) -> Iterator[tuple[torch.Tensor, str]]:
    for model in models:
        tables = {module.weight for module in model.modules() if isinstance(module, torch.nn.Embedding)}
        for weight, name in parameter_names(model).items():
            is_matrix = weight.dim() == 2 or (weight.dim() == 3 and ".experts." in name)
            is_hidden = weight not in tables and not any(word in name for word in _NOT_HIDDEN)
            if weight.requires_grad and is_matrix and is_hidden and min(weight.shape[-2:]) > 1:
                yield weight, name


def _parts_of_fused(setup: Setup, split: Collection[str]) -> dict[torch.Tensor, tuple[int, ...]]:
    """The rows of each part, for one key head."""
    found = {}
    for module, mixer in mixers_of(setup.models, setup.settings):
        for name, rows in mixer.fused_rows().items():
            if rows.split_name in split:
                found[getattr(module, name).weight] = rows.sizes
    return found
