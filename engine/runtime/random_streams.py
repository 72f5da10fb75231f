"""The states of Megatron's streams of random numbers, as tensors.

Under CUDA graphs its tracker holds live generators. Those move on after they are handed out, and a pickled one opens
only beside a GPU.
"""

import random
from typing import Any

import numpy as np
import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.training import checkpointing


def stream_states() -> dict[str, torch.Tensor]:
    streams = tensor_parallel.get_cuda_rng_tracker().get_states()
    return {name: tensor_parallel.convert_cuda_rng_state(state) for name, state in streams.items()}


def set_stream_states(states: dict[str, torch.Tensor]) -> None:
    """A generator is set in place, since a graph may hold it."""
    tracker = tensor_parallel.get_cuda_rng_tracker()
    streams = tracker.get_states()
    for name, saved in states.items():
        state = tensor_parallel.convert_cuda_rng_state(saved)  # a released checkpoint may hold generators
        if isinstance(streams.get(name), torch.Generator):
            streams[name].set_state(state)
        else:
            streams[name] = state
    tracker.set_states(streams)


def use_generators(are_used: bool) -> None:
    """A capture cannot read or set a generator's state, only switch between generators. The numbers stay the same."""
    tracker = tensor_parallel.get_cuda_rng_tracker()
    if getattr(tracker, "use_cudagraphable_rng", are_used) == are_used:  # TE's tracker always has them
        return
    states = tracker.get_states()
    tracker.set_states({name: tensor_parallel.convert_cuda_rng_state(each, are_used) for name, each in states.items()})
    tracker.use_cudagraphable_rng = are_used


def generators() -> list[torch.Generator]:
    streams = tensor_parallel.get_cuda_rng_tracker().get_states()
    return [state for state in streams.values() if isinstance(state, torch.Generator)]


def random_state_request() -> Any:
    """Asks a checkpoint for this rank's random state. Its key names the layout that it belongs to."""
    return checkpointing.get_rng_state(
        "torch_dist",
        parallel_state.get_tensor_model_parallel_group(),
        parallel_state.get_pipeline_model_parallel_group(),
    )


def random_state() -> list[dict[str, Any]]:
    """This rank's, in the form of a checkpoint's."""
    state = {
        "random_rng_state": random.getstate(),
        "np_rng_state": np.random.get_state(),
        "torch_rng_state": torch.get_rng_state(),
        "cuda_rng_state": torch.cuda.get_rng_state() if torch.cuda.is_available() else None,
        "rng_tracker_states": stream_states(),
    }
    return [state]


def set_random_state(saved: list[dict[str, Any]]) -> None:
    state = saved[0]
    random.setstate(state["random_rng_state"])
    np.random.set_state(state["np_rng_state"])
    torch.set_rng_state(state["torch_rng_state"])
    if torch.cuda.is_available():
        torch.cuda.set_rng_state(state["cuda_rng_state"])
    set_stream_states(state["rng_tracker_states"])
