"""A rank's experts as two grouped GEMMs, with the checkpoint keys of Megatron's `SequentialMLP`."""

from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory

from pretrain_engine.kernels.elementwise import swiglu
from pretrain_engine.kernels.gemm import widened


def can_group(config: Any, expert_tp: int) -> bool:
    """Whether `GroupedExperts` computes what this config asks for."""
    sizes = (config.hidden_size, config.moe_ffn_hidden_size // expert_tp)
    return not (
        any(size % 8 for size in sizes)  # the kernel wants rows of whole 16-byte words
        or config.add_bias_linear
        or config.glu_linear_offset
        or config.activation_func_clamp_value
        or config.activation_func_tanh_clamp_scale
        or config.moe_apply_probs_on_input
        or config.moe_latent_size
    )


def grouped_linear(x: torch.Tensor, weights: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    """Rows of `x` up to `ends[0]` times `weights[0].T`, the next up to `ends[1]` times `weights[1].T`, ..."""
    if len(x) == 0:
        return F.linear(x, weights[0])  # keeps the weights in the graph, which DDP relies on
    return F.grouped_mm(widened(x), widened(weights).transpose(1, 2), offs=ends).to(x.dtype)


def _still_when_idle(weights: torch.Tensor, tokens_per_expert: torch.Tensor) -> torch.Tensor:
    """Zeroes the gradient of an expert without tokens, which Blackwell's kernel is reported to leave unwritten."""
    if tokens_per_expert.all() or not (weights.requires_grad and torch.is_grad_enabled()):
        return weights
    is_idle = (tokens_per_expert == 0).to(weights.device).view(-1, 1, 1)
    view = weights.view_as(weights)
    view.register_hook(lambda gradient: gradient.masked_fill(is_idle, 0))
    return view


class GroupedExperts(torch.nn.Module):
    def __init__(self, num_local_experts: int, config: Any, pg_collection: Any) -> None:
        super().__init__()
        self.config = config
        self.ep_group, self.tp_group, self.dp_group = (
            pg_collection.ep,
            pg_collection.expt_tp,
            pg_collection.expt_dp,
        )
        width = config.moe_ffn_hidden_size // self.tp_group.size()
        self._halves = 2 if config.gated_linear_unit else 1
        self.fc1 = self._weights((num_local_experts, self._halves * width, config.hidden_size), 1)
        self.fc2 = self._weights((num_local_experts, config.hidden_size, width), 2)
        if config.perform_initialization:
            config.init_method(self.fc1)
            config.output_layer_init_method(self.fc2)

    def _weights(self, shape: tuple[int, ...], split_axis: int) -> torch.nn.Parameter:
        config = self.config
        weights = torch.nn.Parameter(torch.empty(shape, dtype=config.params_dtype, device=torch.cuda.current_device()))
        tensor_parallel.set_tensor_model_parallel_attributes(weights, True, split_axis, 1)
        # False has DDP reduce the gradient over the experts' own data-parallel group.
        vars(weights)["allreduce"] = (
            self.ep_group.size() == 1 and self.tp_group.size() == config.tensor_model_parallel_size
        )
        return weights

    def forward(
        self, tokens: torch.Tensor, tokens_per_expert: torch.Tensor, probabilities: torch.Tensor
    ) -> tuple[torch.Tensor, None]:
        """`tokens` is [tokens, hidden], sorted by expert."""
        ends = tokens_per_expert.cumsum(0).to(tokens.device, torch.int32, non_blocking=True)
        fc1, fc2 = (_still_when_idle(weights, tokens_per_expert) for weights in (self.fc1, self.fc2))
        inner = grouped_linear(tokens, fc1, ends)
        if self.config.gated_linear_unit and self.config.activation_func is F.silu and inner.is_cpu:
            inner = swiglu(inner)
        elif self.config.gated_linear_unit:
            gate, linear = inner.chunk(2, -1)
            inner = self.config.activation_func(gate) * linear
        else:
            inner = self.config.activation_func(inner)
        return grouped_linear((inner * probabilities.unsqueeze(-1)).to(tokens.dtype), fc2, ends), None

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: tuple[Any, ...] = (), metadata: Any = None
    ) -> dict[str, Any]:
        return {
            f"{prefix}fc1": self._sharded(f"{prefix}experts.linear_fc1", self.fc1, 0, self._halves, sharded_offsets),
            f"{prefix}fc2": self._sharded(f"{prefix}experts.linear_fc2", self.fc2, 1, 1, sharded_offsets),
        }

    def _sharded(self, name: str, weights: torch.Tensor, axis: int, halves: int, outer: tuple[Any, ...]) -> Any:
        """In a checkpoint, a matrix is [expert, rows, columns], with all gate rows before all linear rows."""
        experts, lead = len(weights), len(outer)
        ep, tp = self.ep_group, self.tp_group

        def split(key: str, data: torch.Tensor, replica_id: Any, _flattened: Any) -> list[Any]:
            return [
                ShardedTensor.from_rank_offsets(
                    key,
                    piece,
                    *outer,
                    (lead, ep.rank() * experts + expert, ep.size() * experts),
                    (lead + 1 + axis, half * tp.size() + tp.rank(), halves * tp.size()),
                    replica_id=replica_id,
                    prepend_axis_num=lead + 1,
                )
                for expert, matrix in enumerate(data.detach())
                for half, piece in enumerate(matrix.chunk(halves))
            ]

        def join(pieces: list[torch.Tensor]) -> torch.Tensor:
            return torch.cat(pieces).view(weights.shape)

        return ShardedTensorFactory(f"{name}.weight", weights, split, join, (0, 0, self.dp_group.rank()))
