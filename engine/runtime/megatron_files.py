"""The calls into `megatron.training` that checkpoints need."""

import random
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.strategies.torch import TorchDistSaveShardedStrategy
from megatron.training import checkpointing, get_run_config

from pretrain_engine.runtime.random_streams import set_stream_states, stream_states
from pretrain_engine.runtime.trainer import Trainer


class _Intercept(TorchDistSaveShardedStrategy):
    """Takes what Megatron would write, so that the engine can write it later."""

    entries: list[Any]

    def save(self, sharded_state_dict: Any, _folder: Any) -> None:
        self.entries = list(nested_values(sharded_state_dict))


def begin_checkpoint(trainer: Trainer, iteration: int, root: Path) -> list[Any]:
    """Has Megatron write the small files of `root/iter_*`. Every rank must call it.

    Returns the rest, unwritten: this rank's tensors of the model, and Megatron's pickled objects.
    """
    strategy = _Intercept()
    # The optimizer is ours to save, and the writer checks that the shards fit together.
    with (
        patch.multiple(get_run_config().checkpoint, save_optim=False, ckpt_assume_constant_structure=True),
        patch.object(tensor_parallel.get_cuda_rng_tracker(), "get_states", return_value=stream_states()),
    ):
        checkpointing.save_checkpoint(
            iteration, trainer.chunks, None, None, 0, {"save_strategy": strategy}, save=str(root)
        )
    return strategy.entries


def random_state_request() -> Any:
    """Asks a checkpoint for this rank's random state. Its key names the layout that it belongs to."""
    return checkpointing.get_rng_state(
        "torch_dist",
        parallel_state.get_tensor_model_parallel_group(),
        parallel_state.get_pipeline_model_parallel_group(),
    )


def set_random_state(saved: list[dict[str, Any]]) -> None:
    state = saved[0]
    random.setstate(state["random_rng_state"])
    np.random.set_state(state["np_rng_state"])
    torch.set_rng_state(state["torch_rng_state"])
    if torch.cuda.is_available():
        torch.cuda.set_rng_state(state["cuda_rng_state"])
    set_stream_states(state["rng_tracker_states"])
