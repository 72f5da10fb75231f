"""The states of Megatron's streams of random numbers, as tensors.

Under CUDA graphs its tracker holds live generators. Those move on after they are handed out, and a pickled one opens
only beside a GPU.
"""

import torch
from megatron.core import tensor_parallel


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
