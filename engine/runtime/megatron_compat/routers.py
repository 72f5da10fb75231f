"""Mends faults of Megatron's MoE layers, each of which changes the result without a word.

It can also set aside the settings by which a token's experts depend on the rest of its batch.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import MethodType
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.core.transformer.moe.router import TopKRouter
from megatron.core.transformer.moe.token_dispatcher import MoEAlltoAllTokenDispatcher

_BY_TOKEN: dict[str, Any] = {
    "moe_expert_capacity_factor": None,
    "moe_pad_expert_input_to_capacity": False,
    "moe_router_force_load_balancing": False,
}


def mend_experts(model: torch.nn.Module) -> None:
    for layer in model.modules():
        if isinstance(layer, MoELayer):
            unsummed_expert_biases(layer)
        if isinstance(layer, TopKRouter):
            jitter_in_training_only(layer)
            global_loss_as_on_one_process(layer)


def unsummed_expert_biases(layer: Any) -> None:
    """An expert gets whole tokens, also under sp. Megatron would sum fc2's bias over tp as a dense layer's."""
    for parameter in layer.experts.parameters():
        parameter.sequence_parallel = False


def jitter_in_training_only(router: Any) -> None:
    if type(router).apply_input_jitter is TopKRouter.apply_input_jitter:
        router.apply_input_jitter = MethodType(_jitter, router)


def _jitter(router: Any, hidden: torch.Tensor) -> Any:
    if router.training:
        return TopKRouter.apply_input_jitter(router, hidden)
    return hidden


def global_loss_as_on_one_process(router: Any) -> None:
    """Megatron's is divided by dp, and weighs each micro-batch by the loads of all replicas' present ones."""
    if type(router)._apply_global_aux_loss is TopKRouter._apply_global_aux_loss:
        router._apply_global_aux_loss = MethodType(_global_aux_loss, router)


def _global_aux_loss(
    router: Any, probs: torch.Tensor, scores: torch.Tensor, routes: torch.Tensor, with_padding_mask: bool = False
) -> Any:
    coefficient = router.get_aux_loss_coeff("global_aux_loss")
    if not coefficient:
        return probs
    loads, own_tokens, tokens = moe_utils.get_tokens_per_expert_and_token_count(
        routes, router.tp_cp_group, router.topk, with_padding_mask
    )
    replicas = parallel_state.get_data_parallel_group()
    by_replica = loads.new_zeros(replicas.size(), len(loads))
    by_replica[replicas.rank()] = loads
    dist.all_reduce(by_replica, group=replicas)

    for count in (router.global_tokens_per_expert, router.ga_steps):
        count.data = count.data.float()  # a 16-bit model has rounded its buffers
    mean_loads = mean_loads_so_far(router, by_replica, replicas.rank())

    loss = moe_utils.switch_load_balancing_loss_func(
        scores, mean_loads, tokens, router.topk, len(loads), coefficient, router.config.moe_router_aux_loss_fusion
    )
    return router.attach_and_log_load_balancing_loss(
        probs, coefficient, loss, "global_load_balancing_loss", router.tp_cp_group, valid_token_count=own_tokens
    )


def mean_loads_so_far(router: Any, by_replica: torch.Tensor, replica: int) -> torch.Tensor:
    """Over the step's micro-batches up to this replica's, in the order of the samples. It then counts all replicas'."""
    so_far = replica + 1
    total = router.global_tokens_per_expert + by_replica[:so_far].sum(0)
    mean: torch.Tensor = total / (router.ga_steps + so_far)
    router.global_tokens_per_expert.add_(by_replica.sum(0))
    router.ga_steps.add_(len(by_replica))
    return mean


def dispatch_only_the_routes(dispatcher: Any) -> None:
    """Without a capacity, Megatron's all-to-all dispatcher takes for granted that each token has all its routes."""
    if isinstance(dispatcher, MoEAlltoAllTokenDispatcher):
        dispatcher.preprocess = MethodType(_counted_routes, dispatcher)


def _counted_routes(dispatcher: Any, routes: torch.Tensor) -> Any:
    rows_by_expert = type(dispatcher).preprocess(dispatcher, routes)
    if not dispatcher.drop_and_pad:
        dispatcher.num_out_tokens = routes.sum()
        dispatcher._maybe_update_cuda_sync_point("before_permutation_1")
    return rows_by_expert


@contextmanager
def routing_by_token(models: list[torch.nn.Module]) -> Iterator[None]:
    """Inside, each token goes to the experts that its router chooses, as in a rebuilt or exported model."""
    layers = [layer for model in models for layer in model.modules() if isinstance(layer, MoELayer)]
    with ExitStack() as stack:
        for layer in layers:
            stack.enter_context(patch.multiple(layer.config, **_BY_TOKEN))
            dispatcher = getattr(layer.token_dispatcher, "_comm_manager", layer.token_dispatcher)  # that of `flex`
            if getattr(dispatcher, "drop_and_pad", False):
                # All its attributes are put back: it would take this batch's sizes for those of padded ones.
                stack.enter_context(patch.dict(vars(dispatcher), drop_and_pad=False, num_permuted_tokens=None))
        yield
