"""Reads parts of the tensors in a Hugging Face model's files."""

import pickle
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from zipfile import is_zipfile

import torch
from safetensors import SafetensorError, safe_open

from pretrain_engine.config.errors import ConfigError, Problem

_BASES = ("model.", "transformer.")  # a bare model's names lack these
_EXPERT = re.compile(r"(.*)\.(?:mlp|block_sparse_moe)\.experts\.(\d+)\.(gate_proj|up_proj|down_proj|w[123])\.weight")


class WeightFiles:
    """A file is mapped only while it is read, so that its pages do not add up in this process."""

    def __init__(self, paths: list[Path]) -> None:
        self._paths: dict[str, Path] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._pickled: tuple[Path, dict[str, Any]] | None = None
        for path in paths:
            with self._opened(path) as tensors:
                for name, tensor in tensors.items():
                    self._paths[name] = path
                    self.shapes[name] = tuple(tensor.shape if torch.is_tensor(tensor) else tensor.get_shape())

    def locate(self, name: str) -> tuple[str, tuple[Any, ...], tuple[int, ...]] | None:
        """The stored tensor that holds this one, the index of it there, and its shape."""
        for spelt in (name, *(name.removeprefix(base) for base in _BASES), name.replace("block_sparse_moe", "mlp")):
            if spelt in self.shapes:
                return spelt, (), self.shapes[spelt]
        expert = _EXPERT.fullmatch(name)
        if not expert:
            return None
        # transformers 5 may store a layer's experts as two tensors.
        is_down = expert[3] in ("down_proj", "w2")
        is_up = expert[3] in ("up_proj", "w3")
        stacked = f"{expert[1]}.mlp.experts.{'down_proj' if is_down else 'gate_up_proj'}"
        shape = self.shapes.get(stacked, ())
        if len(shape) != 3 or int(expert[2]) >= shape[0]:
            return None
        rows = shape[1] if is_down else shape[1] // 2
        return stacked, (int(expert[2]), rows * is_up), (rows, shape[2])

    @torch.no_grad()
    def read_into(self, target: torch.Tensor, name: str, box: tuple[slice, ...]) -> None:
        located = self.locate(name)
        assert located
        stored, outer, _ = located
        index: tuple[int | slice, ...] = box
        if outer:
            index = (outer[0], slice(box[0].start + outer[1], box[0].stop + outer[1]), box[1])
        with self._opened(self._paths[stored], stored) as tensors:
            values = tensors[stored][index]
        if not values.is_floating_point() or values.element_size() < 2:
            raise ConfigError(
                Problem(f"{stored} in {self._paths[stored]} is {values.dtype}.", "Use the unquantised model.")
            )
        target.copy_(values)  # outside the block, which would blame the file for a device's error

    @contextmanager
    def _opened(self, path: Path, only: str | None = None) -> Iterator[dict[str, Any]]:
        try:
            if path.suffix == ".safetensors":
                with safe_open(path, "pt") as file:
                    yield {name: file.get_slice(name) for name in ([only] if only else file.keys())}
                return
            if not self._pickled or self._pickled[0] != path:
                self._pickled = path, torch.load(path, "cpu", weights_only=True, mmap=is_zipfile(path))
            yield {name: each for name, each in self._pickled[1].items() if torch.is_tensor(each)}
        except (SafetensorError, OSError, EOFError, RuntimeError, pickle.UnpicklingError) as error:
            if "Weights only" in str(error):
                reason = "it holds more than tensors"
            else:
                reason = str(error).partition("\n")[0]
            raise ConfigError(
                Problem(f"{path} cannot be read ({reason}).", "Copy it again, or fetch it if it is a Git LFS pointer.")
            ) from error
