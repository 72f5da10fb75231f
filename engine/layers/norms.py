"""Norms that Megatron's layers have no slot for: after a block, and over all heads at once."""

from collections.abc import Callable
from typing import Any

import torch
from megatron.core import tensor_parallel

from pretrain_engine.layers.stage import Stage
from pretrain_engine.models.attention import Attention
from pretrain_engine.models.norm import NoNorm
from pretrain_engine.runtime.megatron_compat import surgery


class AcrossHeadsNorm(torch.nn.Module):
    """RMSNorm of all heads together, on this rank's share of them.

    Every rank holds the whole gain and uses a slice of it, because Megatron sums a QK norm's gradient over tp.
    """

    def __init__(self, config: Any, heads: int, tp_group: Any) -> None:
        super().__init__()
        self.eps = config.layernorm_epsilon
        self.zero_centered = config.layernorm_zero_centered_gamma
        self.tp_group = tp_group
        first_gain = 0.0 if self.zero_centered else 1.0
        self.weight = torch.nn.Parameter(
            torch.full((heads * config.kv_channels,), first_gain, dtype=config.params_dtype)
        )
        vars(self.weight)["is_rmsnorm_weight"] = True
        self._first_head = tp_group.rank() * heads // tp_group.size()  # with few key heads, several ranks have each

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """`x` is [sequence, batch, heads, head size]."""
        mean_square = x.float().square().mean((-2, -1), keepdim=True) / self.tp_group.size()
        mean_square = tensor_parallel.reduce_from_tensor_model_parallel_region(mean_square, group=self.tp_group)
        mean_square = tensor_parallel.copy_to_tensor_model_parallel_region(mean_square, group=self.tp_group)
        gain = self.weight.view(-1, x.size(-1)).narrow(0, self._first_head, x.size(-2)).float()
        if self.zero_centered:
            gain = gain + 1
        return (x * (mean_square + self.eps).rsqrt() * gain).to(x.dtype)


def install(stage: Stage) -> None:
    for layer, spec in stage.layers():
        if isinstance(spec.attention, Attention) and spec.attention.norm_spans_heads:
            attention = layer.self_attention
            attention.q_layernorm = AcrossHeadsNorm(stage.config, spec.attention.heads, stage.groups.tp)
            attention.k_layernorm = AcrossHeadsNorm(stage.config, spec.attention.key_heads, stage.groups.tp)
        if isinstance(spec.norm, NoNorm):
            _remove_the_norms_before(layer, stage)
        if spec.post_norm:
            layer.post_attention_layernorm = stage.norm(spec.post_norm.width)
            layer.post_mlp_layernorm = stage.norm(spec.post_norm.width)
            layer.self_attn_bda = _after(layer.post_attention_layernorm, layer.self_attn_bda)
            layer.mlp_bda = _after(layer.post_mlp_layernorm, layer.mlp_bda)


def _after(norm: torch.nn.Module, choose_the_add: Callable[..., Any]) -> Callable[..., Any]:
    """Megatron's layer asks for a function that adds a block's bias and, after dropout, its result to the stream."""

    def choose(training: bool, fused: bool) -> Callable[..., Any]:
        def add(result_and_bias: Any, residual: torch.Tensor, dropout: float) -> Any:
            result, bias = result_and_bias
            normalised = norm(result if bias is None else result + bias)
            return choose_the_add(training, fused)((normalised, None), residual, dropout)

        return add

    return choose


def _remove_the_norms_before(layer: Any, stage: Stage) -> None:
    surgery.remove_norms_before_blocks(layer)
    # TE's layers hold such a norm inside.
    for block, name in ((layer.self_attention, "linear_qkv"), (layer.mlp, "linear_fc1")):
        fused: Any = getattr(block, name, None)
        if hasattr(fused, "layer_norm_weight"):
            outputs = len(fused.weight) * stage.groups.tp.size()
            has_bias = fused.bias is not None and fused.bias.numel() > 0
            options = {"bias": has_bias, "skip_bias_add": name == "linear_fc1"}
            setattr(block, name, stage.column_linear(stage.config.hidden_size, outputs, **options))
