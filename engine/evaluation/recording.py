"""Notes what a short run computes, in a form that is the same on every layout."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from pretrain_engine.callbacks.base import Callback, Run
from pretrain_engine.runtime.shards import shards_of
from pretrain_engine.runtime.spans import Placed, place_pieces

WEIGHTS = "weights"
GRADIENTS = "gradients"


class Recorder(Callback):
    """Writes the first weights, the first applied gradients and each step's loss into a folder."""

    reads_weights = False  # the optimizer's share of them is always current

    def __init__(self, folder: str) -> None:
        self._folder = Path(folder)
        self._losses: list[float] = []
        self._has_gradients = False

    def on_train_start(self, run: Run) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        self._placed = place_pieces(run)
        self._write(WEIGHTS, run.rank, ((each, each.piece.master) for each in self._placed))

    def on_step_end(self, run: Run, record: Mapping[str, Any]) -> None:
        is_passed_over = run.iteration in (run.keywords.get("iterations_to_skip") or ())
        self._losses.append(0.0 if is_passed_over else record["loss"])  # its NaN would differ from every other
        if run.rank == 0:
            (self._folder / "losses.json").write_text(json.dumps(self._losses))
        if not (self._has_gradients or record.get("skipped")):
            self._has_gradients = True
            self._write(GRADIENTS, run.rank, ((each, each.piece.master.grad) for each in self._placed))

    def on_train_end(self, run: Run) -> None:
        del self._placed

    def _write(self, kind: str, rank: int, pieces: Iterable[tuple[Placed, torch.Tensor | None]]) -> None:
        boxes = []
        for placed, values in pieces:
            if values is None:
                continue
            copy = placed.piece.copy_of(placed.entry)
            for shard in (shard for entry in placed.shards(values) for shard in shards_of(entry)):
                place = tuple(map(int, shard.global_shape)), tuple(map(int, shard.global_offset))
                boxes.append((shard.key, copy, *place, shard.data.to("cpu", torch.float32, copy=True)))
        torch.save(boxes, self._folder / f"{kind}-{rank}.pt")


class Recording:
    """Reads that folder. Tensors stay on the disk until they are asked for."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.losses: list[float] = json.loads((folder / "losses.json").read_text())

    @cached_property
    def _boxes(self) -> dict[str, dict[str, list[Any]]]:
        by_kind: dict[str, dict[str, list[Any]]] = {WEIGHTS: defaultdict(list), GRADIENTS: defaultdict(list)}
        for kind, by_key in by_kind.items():
            for path in sorted(self._folder.glob(f"{kind}-*.pt")):
                for key, *box in torch.load(path, mmap=True, weights_only=True):
                    by_key[key].append(box)
        return by_kind

    def names(self, kind: str) -> list[str]:
        return list(self._boxes[kind])

    def copies(self, kind: str, name: str) -> list[torch.Tensor]:
        """The whole tensor, once for each set of ranks that holds one."""
        wholes: dict[Any, torch.Tensor] = {}
        for copy, shape, corner, values in self._boxes[kind][name]:
            if copy not in wholes:
                wholes[copy] = torch.zeros(shape)
            sizes = (1,) * (len(shape) - values.dim()) + values.shape
            wholes[copy][tuple(slice(start, start + size) for start, size in zip(corner, sizes, strict=True))] = values
        return [wholes[copy] for copy in sorted(wholes)]
