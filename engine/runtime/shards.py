"""A model's tensors as Megatron describes them for checkpoints: each one's key and place in the whole."""

from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint


def sharded_state(model: Any) -> dict[str, Any]:
    group = parallel_state.get_data_parallel_group(with_context_parallel=True)
    state: dict[str, Any] = model.sharded_state_dict(metadata={"dp_cp_group": group})
    return state


def tensor_entries(model: Any) -> list[Any]:
    """One entry for each parameter and buffer, which is its `data`."""
    return [
        entry
        for entry in nested_values(sharded_state(model))
        if isinstance(entry, ShardedTensor | ShardedTensorFactory) and "_extra_state" not in entry.key
    ]


def entries_by_tensor(models: list[Any]) -> dict[torch.Tensor, Any]:
    return {entry.data: entry for model in models for entry in tensor_entries(model)}


def shards_of(entry: Any) -> list[Any]:
    """The entry's rectangles of the whole tensor: two for SwiGLU's matrix, many for grouped experts."""
    return list(nested_values([entry.build() if isinstance(entry, ShardedTensorFactory) else entry]))


def own_shards(
    module: torch.nn.Module, split_axes: dict[str, int], prefix: str, offsets: tuple[Any, ...], metadata: Any
) -> dict[str, Any]:
    """For the `sharded_state_dict` of a module of ours, without its children. tp splits what `split_axes` names."""
    replicas = (metadata or {}).get("dp_cp_group") or parallel_state.get_data_parallel_group(with_context_parallel=True)
    entries: dict[str, Any] = make_sharded_tensors_for_checkpoint(
        dict(module.named_parameters(recurse=False)),
        prefix,
        split_axes,
        offsets,
        tp_group=parallel_state.get_tensor_model_parallel_group(),
        dp_cp_group=replicas,
    )
    return entries
