"""Makes `use_cpu_initialization` draw a rank's shard directly, as initialization on a GPU does.

Megatron draws each whole matrix on every rank and copies a slice of it. The first weights are drawn
again for each parameter that was itself drawn at random, and a copy would not count as one.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from megatron.core.extensions import transformer_engine
from megatron.core.tensor_parallel import layers


@contextmanager
def shards_drawn_in_place() -> Iterator[None]:
    def initialize(
        weight: torch.Tensor,
        _rows: int,
        _columns: int,
        _shard_size: int,
        partition_dim: int,
        init_method: Callable[..., Any],
        stride: int = 1,
        skip_set_tensor_parallel_attributes: bool = False,
        **_: Any,
    ) -> None:
        if not skip_set_tensor_parallel_attributes:
            layers.set_tensor_model_parallel_attributes(weight, True, partition_dim, stride)
        init_method(weight)

    name = "_initialize_affine_weight_cpu"
    with patch.object(layers, name, initialize), patch.object(transformer_engine, name, initialize):
        yield
