"""The start-up lines on speed: the kernels that serve, the overlaps that are on, and what would be faster."""

import os
from collections.abc import Iterator
from dataclasses import replace

from pretrain_engine.config.checks import kernels_carry_out_the_flags
from pretrain_engine.config.keywords import Settings
from pretrain_engine.kernels.native.library import library
from pretrain_engine.kernels.selection import Selection
from pretrain_engine.models import delta_net
from pretrain_engine.runtime import environment, te_choices
from pretrain_engine.runtime.device import installed
from pretrain_engine.runtime.fast_kernels import Kernel
from pretrain_engine.training.graph_choice import WHOLE_PASSES

_SWITCHES = {
    "tp_comm_overlap": "tp's exchanges with the GEMMs",
    "overlap_param_gather_with_optimizer_step": "the weights' gather with the optimizer",
    "overlap_moe_expert_parallel_comm": "ep's exchanges with another micro-batch",
    "delay_wgrad_compute": "weight gradients with ep's exchanges",
    "moe_shared_expert_overlap": "shared experts with ep's exchanges",
}


def speed_summary(kernels: Selection, replicas: int, graphs: str | None = None) -> Iterator[tuple[str, str]]:
    s = kernels.settings
    yield "checked", "; ".join(kernels.kernels)
    # A graph of the whole passes leaves the replicas' exchanges outside, where nothing hides them.
    overlaps = list(_overlaps(s, 1 if graphs and graphs.startswith(WHOLE_PASSES) else replicas * s.cp))
    if overlaps:
        yield "overlaps", "; ".join(overlaps)
    if graphs:
        yield "graphs", graphs
    for advice in _advice_on_gpu(kernels) if kernels.device.is_gpu else _advice_on_cpu():
        yield "faster", advice


def _overlaps(s: Settings, replicas: int) -> Iterator[str]:
    if replicas > 1 and s.overlap_grad_reduce:
        yield "the gradients' sum with the backward pass"
    if replicas > 1 and s.overlap_param_gather:
        yield "the weights' gather with the forward pass"
    if s.chunks > 1 and s.flags.get("overlap_p2p_comm", True):
        yield "pp's exchanges with the layers"
    yield from (text for flag, text in _SWITCHES.items() if s.flags.get(flag))


def _advice_on_cpu() -> Iterator[str]:
    was_wanted = library.cache_info().currsize > 0  # tuning asks for it unless the model is tiny
    if was_wanted and library() is None:
        yield "with a C++ compiler that has OpenMP"


def _advice_on_gpu(kernels: Selection) -> Iterator[str]:
    s = kernels.settings
    device = kernels.device
    uses_te = s.transformer_impl == "transformer_engine"
    if uses_te and not any(kernels_carry_out_the_flags(replace(s, transformer_impl="local"))):
        yield "with transformer_impl='local', under which the built-in model's layers are compiled"
    if uses_te and not device.reaches((9, 0)) and not te_choices.has_flash_attn():
        yield "with flash-attn (the `te` extra), which is not installed"
    if s.flags.get(delta_net.VARIANT) in delta_net.NAMES and s.bf16 and not installed("fla"):
        yield "with flash-linear-attention (the `gpu` extra), which is not installed"
    if not device.compiles and s.compile_kernels is None and Kernel.MEGATRON_FUSIONS not in kernels.rejected:
        yield "with gcc and Python's headers, which compiled kernels need"
    wanted = environment.connections_for(s.as_keywords())
    if os.environ.get(environment.CONNECTIONS) != wanted and not environment.is_users(environment.CONNECTIONS):
        yield f"with {environment.CONNECTIONS}={wanted} in the environment: the script started CUDA before run()"
