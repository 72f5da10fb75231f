"""Megatron's router, with its losses and counts kept in a way that a compiled layer can hold.

Megatron's own writes them into global tables, by the layer's number, so each layer would compile anew.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.transformer.module import mark_keep_in_fp32
from megatron.core.transformer.moe import moe_utils

from pretrain_engine.kernels.exchanges import Group
from pretrain_engine.kernels.opaque import opaque
from pretrain_engine.runtime.expert_metrics import CountingRouter
from pretrain_engine.runtime.megatron_compat.routers import mean_loads_so_far

_LOGIT_TYPES = {"fp32": torch.float32, "fp64": torch.float64}


class Router(CountingRouter):
    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        for buffer in self.buffers():
            mark_keep_in_fp32(buffer)
        self._sequence_ranks = Group.named("tp and cp")
        self._replicas = Group.named("dp")
        self._weights = {
            kind: self.get_aux_loss_coeff(kind) for kind in ("aux_loss", "seq_aux_loss", "global_aux_loss")
        }
        # Sinkhorn's loop ends by its values, and forced balancing draws from a stream of its own.
        is_top_k = self.routing_type not in ("sinkhorn", "quantile_balancing")
        self.compiles = is_top_k and not self.config.moe_router_force_load_balancing

    def forward(self, hidden_states: torch.Tensor, padding_mask: torch.Tensor | None = None, **_: Any) -> Any:
        """Each token's weight for each expert, and whether it goes there. `padding_mask` is [batch, sequence]."""
        if padding_mask is not None or not self.compiles:
            return self._by_megatron(hidden_states, padding_mask)
        config = self.config
        logits = self._logits(self.apply_input_jitter(hidden_states).flatten(0, 1))
        weights, routes = moe_utils.topk_routing_with_score_function(
            logits,
            self.topk,
            use_pre_softmax=config.moe_router_pre_softmax,
            num_groups=config.moe_router_num_groups,
            group_topk=config.moe_router_group_topk,
            scaling_factor=config.moe_router_topk_scaling_factor,
            score_function=self.score_function,
            expert_bias=self.expert_bias,
        )
        if config.moe_expert_capacity_factor is not None:
            weights, routes = moe_utils.apply_router_token_dropping(
                weights,
                routes,
                self.topk,
                config.moe_expert_capacity_factor,
                config.moe_token_drop_policy,
                config.moe_pad_expert_input_to_capacity,
            )
        if not (self.training and torch.is_grad_enabled()):  # validation, or the first pass of a recomputed layer
            return weights, routes

        self.count_routes(routes)
        if self.enable_expert_bias:
            self.local_tokens_per_expert.add_(routes.sum(0))
        losses = list(self._losses(logits, length=len(hidden_states)))
        if losses:
            weights = _WithLoss.apply(weights, torch.stack(losses).sum())
        return weights, routes

    @torch.compiler.disable
    def _by_megatron(self, hidden_states: torch.Tensor, padding_mask: torch.Tensor | None) -> Any:
        weights, routes = super().forward(hidden_states, None if padding_mask is None else padding_mask.T.bool())
        if torch.is_grad_enabled():
            self.count_routes(routes)
        return weights, routes

    def apply_input_jitter(self, x: torch.Tensor) -> torch.Tensor:
        spread = self.config.moe_input_jitter_eps
        if spread is None or not self.training:
            return x
        return x * (1 - spread + 2 * spread * torch.rand(x.shape, dtype=x.dtype, device=x.device))

    def _logits(self, x: torch.Tensor) -> torch.Tensor:
        dtype = _LOGIT_TYPES.get(self.config.moe_router_dtype, x.dtype)
        return F.linear(x.to(dtype), self.weight.to(dtype), None if self.bias is None else self.bias.to(dtype))

    def _losses(self, logits: torch.Tensor, length: int) -> Iterator[torch.Tensor]:
        """Each is weighted, and is a sum over tokens like the model's own. The ranks of a sequence each have a part."""
        tokens = len(logits)
        if self.config.moe_z_loss_coeff:
            mean = logits.float().logsumexp(-1).square().mean()
            self.count_loss("z_loss", mean)
            yield self.config.moe_z_loss_coeff * tokens * mean
        if not any(self._weights.values()):
            return
        # Balancing sees the plain choice, without biases, groups or a capacity.
        plain_routes, scores = moe_utils.compute_routing_scores_for_aux_loss(logits, self.topk, self.score_function)
        by_sample = (length, tokens // length, self.num_experts)
        loads = self._sequence_ranks.all_reduce(plain_routes.view(by_sample).sum(0))
        score_sums = scores.view(by_sample).sum(0)
        for kind, weight in self._weights.items():
            if weight:
                loss = self._balancing_loss(kind, score_sums, loads, length * self._sequence_ranks.size)
                self.count_loss(kind, loss)
                yield weight * tokens * self._sequence_ranks.size * loss

    def _balancing_loss(self, kind: str, score_sums: torch.Tensor, loads: torch.Tensor, length: int) -> torch.Tensor:
        """The Switch Transformer's, which is 1 for even loads. Both tensors are [samples, experts]."""
        if kind != "seq_aux_loss":  # the micro-batch counts as one sample
            length *= len(loads)
            score_sums = score_sums.sum(0, keepdim=True)
            loads = loads.sum(0, keepdim=True)
        if kind == "global_aux_loss":
            loads = mean_loads_so_far(self, self._replicas.all_gather(loads), self._replicas.rank)
        loss: torch.Tensor = (score_sums * loads).sum(-1).mean() * (self.num_experts / (self.topk * length**2))
        return loss.float()


@opaque(lambda gradient: gradient.new_empty((), dtype=torch.float32))
def _auxiliary_loss_scale(gradient: torch.Tensor) -> torch.Tensor:
    """Megatron's schedule sets it after the forward pass. The argument keeps this call in the backward pass."""
    scale = moe_utils.MoEAuxLossAutoScaler.main_loss_backward_scale
    if scale is None:
        return gradient.new_ones((), dtype=torch.float32)
    return torch.as_tensor(scale).reshape(()).to(gradient.device, torch.float32, copy=True)


class _WithLoss(torch.autograd.Function):
    """Returns the tensor. Its backward pass starts that of the loss too."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, loss: torch.Tensor) -> torch.Tensor:
        return tensor.clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return gradient, _auxiliary_loss_scale(gradient)
