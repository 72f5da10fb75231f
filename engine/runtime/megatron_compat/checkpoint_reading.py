"""Lets reading a checkpoint unpickle plain data alone, so that a checkpoint cannot run code.

Importing Megatron restricts the index. torch still unpickles all non-tensor entries without restriction.

Megatron also reads a checkpoint's "common" state whenever it loads tensors. The engine takes nothing
from it, and it may hold CUDA tensors or classes of the program that wrote it.
"""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from megatron.core.dist_checkpointing import serialization
from torch.distributed.checkpoint import DefaultLoadPlanner, FileSystemReader

_NUMPY_MODULES = ("numpy.core.multiarray", "numpy._core.multiarray")  # a random state, by numpy 1 and 2


def _read_entry(planner: Any, item: Any, value: io.BytesIO) -> None:
    rebuild = np.empty(0).__reduce__()[0]
    with torch.serialization.safe_globals([(rebuild, f"{module}._reconstruct") for module in _NUMPY_MODULES]):  # type: ignore[misc]
        planner.state_dict[item.dest_index.fqn] = torch.load(value, map_location="cpu", weights_only=True)


@contextmanager
def index_read_once() -> Iterator[None]:
    """A checkpoint's index lists every rank's pieces, and each load of tensors would read it again, twice."""
    read = FileSystemReader.read_metadata
    indices: dict[str, Any] = {}

    def remembered(reader: Any, *args: Any, **kwargs: Any) -> Any:
        if str(reader.path) not in indices:
            indices[str(reader.path)] = read(reader, *args, **kwargs)
        return indices[str(reader.path)]

    with patch.object(FileSystemReader, "read_metadata", remembered):
        yield


@contextmanager
def plain_data_only() -> Iterator[None]:
    with (
        patch.object(DefaultLoadPlanner, "load_bytes", _read_entry),
        patch.object(serialization, "load_common_state_dict", lambda *_, **__: {}),
    ):
        yield
