"""Chooses the modules behind Megatron's layer specs for a run's kernel set."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from megatron.core.models.backends import LocalSpecProvider
from megatron.core.transformer.mlp import MLPSubmodules
from megatron.core.transformer.moe.experts import SequentialMLP

from pretrain_engine.config.errors import ConfigError, Problem
from pretrain_engine.config.keywords import Settings
from pretrain_engine.kernels import te_attention
from pretrain_engine.kernels.accumulation import embedding
from pretrain_engine.kernels.attention import FusedAttention
from pretrain_engine.kernels.elementwise import SwigluMLP, rope
from pretrain_engine.kernels.experts import GroupedExperts, can_group
from pretrain_engine.kernels.fp8 import fp8_linear
from pretrain_engine.kernels.linear import linear
from pretrain_engine.kernels.norm import Norm
from pretrain_engine.kernels.sdpa import without_cudnn
from pretrain_engine.runtime import te_choices
from pretrain_engine.runtime.device import Device
from pretrain_engine.runtime.fast_kernels import caching
from pretrain_engine.runtime.megatron_compat import layer_backend, shortcuts
from pretrain_engine.runtime.megatron_compat.allocator import reuse_freed_memory
from pretrain_engine.runtime.megatron_compat.label_smoothing import whole_vocabulary_smoothed
from pretrain_engine.runtime.megatron_compat.linear import with_gemm


class LocalBackend(LocalSpecProvider):
    def __init__(self, settings: Settings, device: Device, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._settings = settings
        self._device = device
        self._gemm = fp8_linear if settings.te_fp8 else linear

    def column_parallel_linear(self) -> type:
        return with_gemm(super().column_parallel_linear(), self._gemm, is_plain=self._gemm is linear)

    def row_parallel_linear(self) -> type:
        return with_gemm(super().row_parallel_linear(), self._gemm, is_plain=self._gemm is linear)

    def layer_norm(self, *_: Any, **__: Any) -> type:
        return Norm

    def mlp_module(self, *args: Any, **kwargs: Any) -> Any:
        return super().mlp_module(*args, **kwargs) if self._device.is_gpu else SwigluMLP  # Megatron's is compiled

    def core_attention(self) -> Any:
        return _attention(self._settings)

    def grouped_mlp_modules(self, moe_use_grouped_gemm: bool) -> Any:
        linears = MLPSubmodules(linear_fc1=self.column_parallel_linear(), linear_fc2=self.row_parallel_linear())
        grouped = moe_use_grouped_gemm and not self._settings.te_fp8

        def experts(count: int, config: Any, pg_collection: Any, **kwargs: Any) -> torch.nn.Module:
            if grouped and can_group(config, pg_collection.expt_tp.size()):
                return GroupedExperts(count, config, pg_collection)
            one_by_one: torch.nn.Module = SequentialMLP(count, config, linears, pg_collection, **kwargs)
            for name, module in one_by_one.named_modules():
                if config.add_bias_linear and name.endswith("linear_fc2"):
                    # An expert adds its bias in place, which autograd forbids on the view that this returns.
                    module.register_forward_hook(lambda _layer, _inputs, output: (output[0].clone(), output[1]))
            return one_by_one

        return experts


def _attention(s: Settings) -> Any:
    alibi = s.position_embedding_type == "alibi"
    return partial(FusedAttention, flash=s.use_flash_attn, isolate=s.isolates_documents, alibi=alibi)


def kernel_set(settings: Settings, device: Device) -> AbstractContextManager[None]:
    """Inside, Megatron's spec functions give the modules of this run's kernel set."""
    if settings.transformer_impl == "local":
        return layer_backend.local_backend(partial(LocalBackend, settings, device), Norm)
    if te_choices.needs_our_attention(settings):
        return layer_backend.te_attention(lambda _theirs: _attention(settings))
    extend = partial(
        te_attention.extended,
        isolate=settings.isolates_documents,
        flash=settings.use_flash_attn,
        has_fused_kernel=te_choices.has_fused_attention() or te_choices.attention_is_tes_alone(settings),
    )
    return layer_backend.te_attention(extend)


@contextmanager
def running_kernels(settings: Settings, device: Device) -> Iterator[None]:
    """For the whole of a run, not only while its model is built."""
    if not device.is_gpu:
        reuse_freed_memory()
    is_local = settings.transformer_impl == "local"
    with (
        shortcuts.shortcuts(rope, embedding, on_gpu=device.is_gpu) if is_local else nullcontext(),
        caching(),
        without_cudnn(),  # for a user's own calls, where torch would choose it. The engine's name their kernels
        whole_vocabulary_smoothed(),
    ):
        yield


def require_our_attention(model: torch.nn.Module) -> None:
    """For ALiBi, which no other carries out."""
    for module in model.modules():
        if not isinstance(getattr(module, "core_attention", None), FusedAttention | None):
            cause = "position_embedding_type='alibi' needs the engine's attention, and the model has another."
            fix = "Build its layers with Megatron's spec functions."
            raise ConfigError(Problem(cause, fix, keywords=["position_embedding_type"]))
