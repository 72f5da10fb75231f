"""A rank's experts as two grouped GEMMs, with the checkpoint keys of Megatron's `SequentialMLP`."""

from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from torch.autograd.function import once_differentiable

from pretrain_engine.kernels.accumulation import buffer_of, nothing_more
from pretrain_engine.kernels.elementwise import swiglu
from pretrain_engine.kernels.gemm import EXPERTS, product_into
from pretrain_engine.runtime.fast_kernels import Kernel, serves

_WORTH_A_CALL = 2**22  # numbers in an expert's matrix: a further pass over fewer costs a GPU less than a call does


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


class _GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weights: torch.Tensor, groups: "Groups") -> torch.Tensor:
        ctx.save_for_backward(x, weights)
        ctx.groups = groups
        return groups.products(x, weights.mT)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None, None]:
        x, weights = ctx.saved_tensors
        gradient = gradient.contiguous()
        buffer = buffer_of(weights)
        if not ctx.needs_input_grad[1]:
            return ctx.groups.products(gradient, weights), None, None
        if buffer is None:
            sums = torch.zeros_like(weights, dtype=torch.float32)
        else:
            sums = buffer
        ctx.groups.add_outer_products(sums, gradient, x)
        grad_weights = sums.to(weights.dtype) if buffer is None else nothing_more(weights)
        return ctx.groups.products(gradient, weights), grad_weights, None


class Groups:
    """Rows that are sorted by expert. A GPU multiplies them in one call; for a CPU that call is itself a loop."""

    def __init__(self, rows_by_expert: torch.Tensor, device: torch.device) -> None:
        self._is_one_call = device.type != "cpu" and serves(Kernel.GROUPED_GEMM)
        self._counts: list[int] = rows_by_expert.tolist()
        self._ends = rows_by_expert.cumsum(0, dtype=torch.int32).to(device, non_blocking=True)

    def linear(self, x: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """Each expert's rows times its `weights[expert].T`."""
        result: torch.Tensor = _GroupedLinear.apply(x, weights, self)
        return result

    def products(self, x: torch.Tensor, matrices: torch.Tensor) -> torch.Tensor:
        if self._is_one_call and len(x):
            return F.grouped_mm(x, matrices, offs=self._ends)
        out = x.new_empty(len(x), matrices.size(2), dtype=torch.float32)
        for part, rows, matrix in zip(out.split(self._counts), x.split(self._counts), matrices, strict=True):
            if len(rows):
                product_into(part, rows, matrix, EXPERTS)
        return out.to(x.dtype)

    def add_outer_products(self, sums: torch.Tensor, a: torch.Tensor, b: torch.Tensor) -> None:
        """Each expert's `sums[expert] += a.T @ b`."""
        if self._is_one_call and len(a) and sums[0].numel() < _WORTH_A_CALL:  # the grouped kernel cannot add
            products = F.grouped_mm(a.T, b, offs=self._ends)
            if not all(self._counts):  # Blackwell's is reported to leave an idle expert's part unwritten
                products.masked_fill_((self._ends.diff(prepend=self._ends.new_zeros(1)) == 0).view(-1, 1, 1), 0)
            sums += products
            return
        for part, left, right in zip(sums, a.split(self._counts), b.split(self._counts), strict=True):
            if len(left):
                product_into(part, left.T, right, EXPERTS, add=True)


class GroupedExperts(torch.nn.Module):
    def __init__(self, num_local_experts: int, config: Any, pg_collection: Any) -> None:
        super().__init__()
        self.config = config
        self.ep_group = pg_collection.ep
        self.tp_group = pg_collection.expt_tp
        self.dp_group = pg_collection.expt_dp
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
        groups = Groups(tokens_per_expert, tokens.device)
        activate = self.config.activation_func
        inner = groups.linear(tokens, self.fc1)
        if self.config.gated_linear_unit and activate is F.silu:
            return groups.linear(swiglu(inner, probabilities), self.fc2), None
        if self.config.gated_linear_unit:
            gate, linear = inner.chunk(2, -1)
            inner = activate(gate) * linear
        else:
            inner = activate(inner)
        return groups.linear((inner * probabilities.unsqueeze(-1)).to(tokens.dtype), self.fc2), None

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: tuple[Any, ...] = (), metadata: Any = None
    ) -> dict[str, Any]:
        return {
            f"{prefix}fc1": self._sharded(f"{prefix}experts.linear_fc1", self.fc1, 0, self._halves, sharded_offsets),
            f"{prefix}fc2": self._sharded(f"{prefix}experts.linear_fc2", self.fc2, 1, 1, sharded_offsets),
        }

    def _sharded(self, name: str, weights: torch.Tensor, axis: int, halves: int, outer: tuple[Any, ...]) -> Any:
        """In a checkpoint, a matrix is [expert, rows, columns], with all gate rows before all linear rows."""
        experts = len(weights)
        lead = len(outer)
        ep = self.ep_group
        tp = self.tp_group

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
