"""Keeps Megatron from reading a checkpoint's pickled "common" state whenever it loads tensors.

The engine takes nothing from it. It may hold CUDA tensors, such as FP16's loss scale, and then it
cannot be unpickled without a GPU.
"""

from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

from megatron.core.dist_checkpointing import serialization


def without_common_state() -> AbstractContextManager[Any]:
    return patch.object(serialization, "load_common_state_dict", lambda *_, **__: {})
