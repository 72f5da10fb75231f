"""Where the rows of one of our matrices lie in transformers' tensors. Import and export read the same table."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from pretrain_engine.models.part import Model

_KEY = re.compile(r"(?P<in_layer>decoder\.layers\.(?:(?P<layer>\d+)\.)?)?(?P<stem>.*?)(?P<kind>weight|bias)")
_OF_EXPERTS = "mlp.experts.experts."


@dataclass(frozen=True)
class Rows:
    """A run of rows that both sides hold in the same order."""

    name: str  # of their tensor
    ours: int  # the first row in our matrix
    theirs: int
    count: int
    is_first_part: bool  # in a matrix of queries, keys and values: these are queries


@dataclass(frozen=True)
class Parts:
    """Their tensors that one of ours holds. A name that comes again goes on in the same tensor.

    `{}` in a name stands for `weight` or `bias`, and `{layer}` and `{expert}` for those numbers.
    """

    names: tuple[str, ...]
    by_key_group: bool = False  # each group's query heads, then its key, then its value; else equal parts in turn
    transposed: bool = False  # their matrices are [inputs, outputs]
    is_padded: bool = False  # we have rows beyond the vocabulary


def parts(*names: str, by_key_group: bool = False, transposed: bool = False, is_padded: bool = False) -> Parts:
    return Parts(names, by_key_group, transposed, is_padded)


type Table = dict[str, Parts]  # by our key, without the layer's prefix and without `weight` or `bias`


@dataclass(frozen=True)
class Placement:
    rows: list[Rows]
    transposed: bool
    by_key_group: bool  # it holds queries, keys and values

    def shapes(self, ours: Sequence[int]) -> dict[str, tuple[int, ...]]:
        """Of their tensors, given the shape of ours."""
        heights = {run.name: run.theirs + run.count for run in self.rows}
        return {name: (height, *ours[1:])[:: -1 if self.transposed else 1] for name, height in heights.items()}


def leading_axes(key: str) -> int:
    """A checkpoint stacks a key's matrices by layer, unless the key names its layer, and then by expert."""
    found = _KEY.fullmatch(key)
    if found:
        return (bool(found["in_layer"]) and found["layer"] is None) + (_OF_EXPERTS in key)
    return 0


def place(table: Table, model: Model, key: str, index: Sequence[int], shape: Sequence[int]) -> Placement | None:
    """Of the matrix of that `shape` at `index` along the key's leading axes. None for a key that the family lacks."""
    found = _KEY.fullmatch(key)
    entry = table.get(found["stem"]) if found else None
    if not found or not entry:
        return None
    numbers = {"layer": found["layer"] or next(iter(index), None), "expert": index[-1] if index else None}
    names = [name.format(found["kind"], **numbers) for name in entry.names]
    height = model["vocab_size"] if entry.is_padded else shape[0]
    groups = 1
    sizes = [height // len(names)] * len(names)
    if entry.by_key_group:
        groups = model["num_query_groups"]
        head = model["kv_channels"]
        sizes = [model["num_attention_heads"] // groups * head, head, head]
    return Placement(list(_runs(names, sizes, groups)), entry.transposed and len(shape) == 2, entry.by_key_group)


def _runs(names: list[str], sizes: list[int], groups: int) -> Iterator[Rows]:
    filled = dict.fromkeys(names, 0)
    for part, (name, size) in enumerate(zip(names, sizes, strict=True)):
        for group in range(groups):
            yield Rows(name, group * sum(sizes) + sum(sizes[:part]), filled[name], size, is_first_part=part == 0)
            filled[name] += size
