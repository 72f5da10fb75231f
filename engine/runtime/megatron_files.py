"""The calls into `megatron.training` that checkpoints need."""

import random
from pathlib import Path
from typing import Any

import numpy as np
import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.training import checkpointing

from pretrain_engine.runtime.trainer import Trainer


def write_checkpoint(trainer: Trainer, iteration: int, root: Path) -> None:
    """Has Megatron write `root/iter_*` and its tracker files. Every rank must call it."""
    trainer.gather_weights()
    checkpointing.save_checkpoint(iteration, trainer.chunks, trainer.optimizer, trainer.scheduler, 0, save=str(root))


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
    tracker = tensor_parallel.get_cuda_rng_tracker()
    graph_safe = tensor_parallel.is_graph_safe_cuda_rng_tracker(tracker)
    tracker.set_states(
        {
            name: tensor_parallel.convert_cuda_rng_state(value, to_graphable=graph_safe)
            for name, value in state["rng_tracker_states"].items()
        }
    )
