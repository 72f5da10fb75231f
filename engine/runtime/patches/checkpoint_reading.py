"""Lets reading a checkpoint unpickle plain data alone, so that a checkpoint cannot run code.

torch unpickles the index and all non-tensor entries without restriction. Megatron restricts the
index, but allows a function of torch's that unpickles its argument freely in turn.

Megatron also reads a checkpoint's "common" state whenever it loads tensors. The engine takes nothing
from it, and it may hold CUDA tensors or classes of the program that wrote it.
"""

import io
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import IO, Any
from unittest.mock import patch

import numpy as np
import torch
from megatron.core.dist_checkpointing import serialization
from megatron.core.safe_globals import SafeDCPUnpickler
from torch.distributed.checkpoint import DefaultLoadPlanner, filesystem

_CALL_OTHERS = ("_load_from_bytes", "_rebuild_from_type_v2")
_NUMPY_MODULES = ("numpy.core.multiarray", "numpy._core.multiarray")  # a random state, by numpy 1 and 2


class _IndexUnpickler(SafeDCPUnpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name in _CALL_OTHERS:
            raise pickle.UnpicklingError(f"Refusing to unpickle disallowed class '{module}.{name}'")
        return super().find_class(module, name)


def _read_index(file: IO[bytes]) -> Any:
    return _IndexUnpickler(file).load()


def _read_entry(planner: Any, item: Any, value: io.BytesIO) -> None:
    rebuild = np.empty(0).__reduce__()[0]
    with torch.serialization.safe_globals([(rebuild, f"{module}._reconstruct") for module in _NUMPY_MODULES]):  # type: ignore[misc]
        planner.state_dict[item.dest_index.fqn] = torch.load(value, map_location="cpu", weights_only=True)


@contextmanager
def plain_data_only() -> Iterator[None]:
    with (
        patch.object(filesystem, "pickle", SimpleNamespace(**vars(pickle) | {"load": _read_index})),
        patch.object(DefaultLoadPlanner, "load_bytes", _read_entry),
        patch.object(serialization, "load_common_state_dict", lambda *_, **__: {}),
    ):
        yield
