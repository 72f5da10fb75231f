"""Has Megatron prepare a checkpoint without writing its tensors, and hands those to torch's writer."""

import json
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any
from unittest.mock import patch

from megatron.core import tensor_parallel
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.strategies import torch as torch_format
from megatron.core.dist_checkpointing.strategies.global_plan_validation import validate_global_plan
from megatron.core.dist_checkpointing.strategies.torch import MCoreSavePlanner, TorchDistSaveShardedStrategy
from megatron.training import checkpointing, get_args, get_run_config
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.default_planner import create_default_global_save_plan

from pretrain_engine.config.flags import megatron_flags
from pretrain_engine.config.value_types import is_plain
from pretrain_engine.config.variables import with_references
from pretrain_engine.runtime.random_streams import stream_states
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
        _args_with_references(),
    ):
        checkpointing.save_checkpoint(
            iteration, trainer.chunks, None, None, 0, {"save_strategy": strategy}, save=str(root)
        )
    return strategy.entries


def _args_with_references() -> AbstractContextManager[Any]:
    """Megatron stores a copy of its args, and the entries of `extra` are among those."""
    args = vars(get_args())
    added = {name: value for name, value in args.items() if name not in megatron_flags() and is_plain(value)}
    stored = with_references({"extra": added})["extra"]
    changed = {name: value for name, value in stored.items() if value != added[name]}
    as_plain_text = json.loads(json.dumps(changed))  # a class of ours in the pickle would keep Megatron from loading it
    return patch.multiple(get_args(), **as_plain_text) if changed else nullcontext()


def for_torchs_writer(entries: list[Any]) -> dict[str, Any]:
    """Megatron's sharded entries as torch's. Objects are pickled here, so later steps cannot change them."""
    by_key, _, _ = torch_format._replace_state_dict_keys_with_sharded_keys(dict(enumerate(entries)))
    state: dict[str, Any] = torch_format.mcore_to_pyt_state_dict(by_key)
    return state


class GapTolerantPlanner(MCoreSavePlanner):
    def _create_global_plan(self, all_plans: list[Any]) -> tuple[list[Any], Any]:
        """Checks that the weights' shards fill their tensors. The optimizer's have gaps at frozen layers."""
        plans, metadata = create_default_global_save_plan(all_plans)
        weights = {key: each for key, each in metadata.state_dict_metadata.items() if not key.startswith("optimizer.")}
        errors = validate_global_plan(plans, dcp.Metadata(weights))
        if errors:
            raise ValueError(f"The model's sharded_state_dict does not cover its tensors exactly once: {errors[0]}")
        return plans, metadata
