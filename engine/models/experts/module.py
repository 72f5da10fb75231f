"""The module of a mixture of experts. Where they lie on several ranks, Megatron's dispatcher does the exchanges."""

from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.models.gpt.moe_module_specs import get_moe_module_spec_for_backend
from megatron.core.transformer.moe.moe_layer import MoELayer, MoESubmodules
from megatron.core.utils import make_sharded_tensor_for_checkpoint

from pretrain_engine.kernels.experts import GroupedExperts
from pretrain_engine.kernels.grouped_gemm import is_one_call, sorted_routes
from pretrain_engine.kernels.linear_layers import replicated
from pretrain_engine.kernels.recomputation import recomputed
from pretrain_engine.models.experts import Experts
from pretrain_engine.models.experts.router import Router
from pretrain_engine.models.factory import BlockModule, ModuleFactory
from pretrain_engine.models.mlp.module import FeedForward

_HOPPER = (9, 0)  # before it, torch's grouped GEMM is a loop that reads the counts


def mixture_of_experts(factory: ModuleFactory, spec: Experts, number: int) -> Any:
    """Transformer Engine's router, permutation and grouped GEMM come inside Megatron's layer."""
    if not factory.uses_te:
        return MixtureOfExperts(factory, spec, number)
    config = factory.config
    build = get_moe_module_spec_for_backend(
        factory.backend, spec.count, config.moe_grouped_gemm, config.use_te_activation_func
    )
    return build(config=config, layer_number=number + 1, pg_collection=factory.groups)


class MixtureOfExperts(MoELayer, BlockModule):
    def __init__(self, factory: ModuleFactory, spec: Experts, number: int) -> None:
        config = factory.config
        submodules = MoESubmodules(
            router=Router,
            experts=factory.backend.grouped_mlp_modules(config.moe_grouped_gemm),
            shared_experts=lambda **_: SharedExpert(factory, spec),
        )
        super().__init__(config, submodules, layer_number=number + 1, pg_collection=factory.groups)
        self.spec = spec
        self._is_recomputed = factory.recomputes("moe")
        has_all_experts = factory.groups.ep.size() == 1 and factory.groups.expt_tp.size() == 1
        self._sorts_by_itself = has_all_experts and isinstance(self.experts, GroupedExperts)

    def forward(self, hidden_states: torch.Tensor, padding_mask: torch.Tensor | None = None) -> Any:
        weights, routes = self.router(hidden_states, padding_mask)  # each [tokens, experts]
        if self._sorts_by_itself:
            result = self._perhaps_recomputed(self._on_this_rank, hidden_states, weights)
        else:
            result = self._outside_the_graph(hidden_states, weights, routes)
        if self.shared_experts is not None:
            result = result + self.shared_experts(hidden_states)
        return result, None

    def _perhaps_recomputed(self, function: Any, *inputs: torch.Tensor) -> Any:
        return recomputed(function, self.config, *inputs) if self._is_recomputed else function(*inputs)

    def _on_this_rank(self, x: torch.Tensor, weights: torch.Tensor) -> Any:
        """A route that an expert's capacity has dropped stays, with the weight 0, so that no shape changes."""
        chosen_weights, chosen = weights.topk(self.spec.topk)
        routes = sorted_routes(chosen, self.spec.count)
        rows, _ = self.experts(routes.spread(x.flatten(0, 1)), routes.counts, routes.by_row(chosen_weights))
        return routes.collect(rows).view(x.shape)

    @torch.compiler.disable
    def _outside_the_graph(self, *inputs: torch.Tensor) -> Any:
        """This divides a compiled layer, since the number of rows that arrive changes with every call."""
        return self._perhaps_recomputed(self._by_the_dispatcher, *inputs)

    def _by_the_dispatcher(self, x: torch.Tensor, weights: torch.Tensor, routes: torch.Tensor) -> Any:
        arrived = self.dispatch(*self.preprocess(x, weights, routes))
        rows, _ = self.routed_experts_compute(*arrived)
        return self.postprocess(self.combine(rows), None)

    def waits_for_the_device(self, *, is_compiled: bool) -> str | None:
        if not self._sorts_by_itself:
            return "the experts' dispatcher reads their row counts"
        if not self.router.compiles:
            return "this kind of router is Megatron's own"
        weights = self.experts.linear_fc1.weight
        if is_one_call(weights) and weights.dtype == torch.bfloat16 and torch.cuda.get_device_capability() >= _HOPPER:
            return None
        return "without the grouped GEMM, a loop reads the experts' row counts"


class SharedExpert(FeedForward):
    """Every token visits it. It returns its result alone, as Megatron's does."""

    def __init__(self, factory: ModuleFactory, spec: Experts) -> None:
        assert spec.shared
        is_recomputed = factory.recomputes("shared_experts") or factory.recomputes("moe")
        super().__init__(factory, spec.shared, holds_norm=False, is_recomputed=is_recomputed)
        config = factory.config
        self.gate_weight = None
        if spec.has_shared_gate:
            values = torch.empty(1, spec.hidden_size, dtype=config.params_dtype, device=torch.cuda.current_device())
            self.gate_weight = replicated(values, config)
            if config.perform_initialization:
                config.init_method(self.gate_weight)

    def forward(self, hidden_states: torch.Tensor, **_: Any) -> Any:
        result, _bias = super().forward(hidden_states)
        if self.gate_weight is None:
            return result
        return result * F.linear(hidden_states, self.gate_weight).sigmoid()

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: tuple[Any, ...] = (), metadata: Any = None
    ) -> dict[str, Any]:
        entries = super().sharded_state_dict(prefix, sharded_offsets, metadata)
        if self.gate_weight is not None:
            key = f"{prefix}gate_weight"
            entries[key] = make_sharded_tensor_for_checkpoint(self.gate_weight, key, prepend_offsets=sharded_offsets)
        return entries
