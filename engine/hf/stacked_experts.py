"""Tensors that hold all of a layer's experts. The tables name each expert's matrices, as if they stood alone.

transformers 5 may store `gate_up_proj` as [experts, gates and then linear parts, inputs]. gpt-oss always stacks, with
its matrices transposed and with each gate beside its linear part.
"""

import re
from dataclasses import dataclass

_EXPERT = re.compile(
    r"(?P<layer>.*)\.(?:mlp|block_sparse_moe)\.experts\.(?P<expert>\d+)\."
    r"(?P<matrix>gate_proj|up_proj|down_proj|w[123])\.(?P<kind>weight|bias)"
)
_HALF = {"gate_proj": 0, "w1": 0, "up_proj": 1, "w3": 1}


@dataclass(frozen=True)
class Slot:
    """Where one expert's matrix or bias lies."""

    stacked: str  # the name of the tensor that holds it
    expert: int
    half: int | None  # 0 for the gates and 1 for the linear parts. None for the down projection
    is_interleaved: bool  # in gpt-oss's form

    @classmethod
    def of(cls, name: str, *, is_interleaved: bool) -> "Slot | None":
        found = _EXPERT.fullmatch(name)
        if not found:
            return None
        half = _HALF.get(found["matrix"])
        stacked = f"{found['layer']}.mlp.experts.{'down_proj' if half is None else 'gate_up_proj'}"
        return cls(stacked + ("_bias" if found["kind"] == "bias" else ""), int(found["expert"]), half, is_interleaved)

    def shape(self, stacked: tuple[int, ...]) -> tuple[int, ...]:
        rows, *columns = stacked[:0:-1] if self.is_interleaved else stacked[1:]
        return (rows if self.half is None else rows // 2, *columns)

    def stacked_shape(self, experts: int, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The inverse."""
        matrix = (shape[0] if self.half is None else 2 * shape[0], *shape[1:])
        return (experts, *(reversed(matrix) if self.is_interleaved else matrix))

    def index(self, stacked: tuple[int, ...], box: tuple[slice, ...]) -> tuple[int | slice, ...]:
        """Of that box of the expert's matrix. In the interleaved form, what it gives is transposed."""
        rows, *columns = box
        if self.half is not None and self.is_interleaved:
            rows = slice(2 * rows.start + self.half, 2 * rows.stop, 2)
        elif self.half:
            first = self.shape(stacked)[0]
            rows = slice(first + rows.start, first + rows.stop)
        return (self.expert, *columns, rows) if self.is_interleaved else (self.expert, rows, *columns)
