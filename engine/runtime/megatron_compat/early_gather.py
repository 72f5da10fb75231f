"""`overlap_param_gather_with_optimizer_step`: a stage's first chunk is gathered while the others are updated."""

from typing import Any
from unittest.mock import patch

from megatron.training import get_args, get_run_config

NAME = "overlap_param_gather_with_optimizer_step"


def turn_on_after_validation() -> None:
    """Megatron refuses it with its own sharded checkpoints of the optimizer, which the engine does not use."""
    for holder in (get_args(), get_run_config().optimizer):
        setattr(holder, NAME, True)


def leave_out_the_experts(chunk: Any) -> None:
    """Megatron would gather them too, before their own optimizer has stepped. The forward pass gathers them."""
    start_param_sync = chunk.start_param_sync

    def start(*args: Any, force_dispatch: bool = False, **kwargs: Any) -> None:
        experts = [] if force_dispatch else chunk.expert_parallel_bucket_groups
        with patch.object(chunk, "expert_parallel_bucket_groups", experts):
            start_param_sync(*args, force_dispatch=force_dispatch, **kwargs)

    chunk.start_param_sync = start
