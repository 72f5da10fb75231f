"""A CUDA graph replays only what it saw computed, so nothing may come from a cache while one is captured."""

import torch


def is_capturing(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()
