"""Reads whole tensors from a checkpoint of any layout, in one process and without a model."""

import pickle
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch.distributed import checkpoint as dcp

from pretrain_engine.config.errors import ConfigError
from pretrain_engine.runtime.patches.checkpoint_reading import plain_data_only


@contextmanager
def reading(folder: Path) -> Iterator[None]:
    try:
        with plain_data_only():
            yield
    except (dcp.CheckpointException, OSError, EOFError, pickle.UnpicklingError) as error:
        cause = next((failure for failure, _ in getattr(error, "failures", {}).values()), error)
        if found := re.search(r"(?:GLOBAL|disallowed class) '?([\w.]+)", str(cause)):
            raise ConfigError(
                f"{folder} holds a pickled {found[1]}, and only tensors and plain data are loaded, since anything "
                "else could run code. Use a checkpoint that holds no such objects."
            ) from None
        raise ConfigError(f"{folder} cannot be read ({cause}). Move it away to use the checkpoint before it.") from None


def stored_entries(folder: Path) -> dict[str, Any]:
    """torch's record of each key: a tensor's `size` and `properties`, or a mark for pickled bytes."""
    with reading(folder):
        return dict(dcp.FileSystemReader(folder).read_metadata().state_dict_metadata)


def is_weight(key: str, entry: Any) -> bool:
    return hasattr(entry, "size") and not re.match(r"(chained_\d+\.)*optimizer\.", key) and "_extra_state" not in key


def read_weights(folder: Path) -> dict[str, torch.Tensor]:
    """The model's tensors by key. Those of the layers have the layer as their first axis."""
    weights = {
        key: torch.empty(entry.size, dtype=entry.properties.dtype)
        for key, entry in stored_entries(folder).items()
        if is_weight(key, entry)
    }
    with reading(folder), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        dcp.load(weights, storage_reader=dcp.FileSystemReader(folder), no_dist=True)
    return weights
