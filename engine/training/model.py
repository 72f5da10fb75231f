"""Calls the model provider, and gives what it returns our kernels, first weights and output head."""

import argparse
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer.module import MegatronModule

from pretrain_engine.config.errors import ConfigError, Problem, raise_if_any
from pretrain_engine.config.keywords import Settings
from pretrain_engine.data.batches import read_batch
from pretrain_engine.kernels.adamw import use_adamw
from pretrain_engine.kernels.amendments import amend
from pretrain_engine.kernels.backend import kernel_set, use_te_checkpoint_keys
from pretrain_engine.kernels.cross_entropy import MaxZ
from pretrain_engine.kernels.first_weights import DrawLog, redraw
from pretrain_engine.kernels.fp8 import weights_cast_once
from pretrain_engine.kernels.head import install_head, predicted_ids
from pretrain_engine.kernels.muon import use_muon
from pretrain_engine.runtime.device import Device
from pretrain_engine.runtime.megatron_compat.routers import mend_experts
from pretrain_engine.runtime.megatron_compat.shard_initialization import shards_drawn_in_place
from pretrain_engine.runtime.output import MegatronOutput
from pretrain_engine.runtime.provider_calls import Providers, call
from pretrain_engine.runtime.te_import import te_problem
from pretrain_engine.runtime.trainer import Trainer

_MUST_MATCH = (
    *("tensor_model_parallel_size", "pipeline_model_parallel_size", "virtual_pipeline_model_parallel_size"),
    *("context_parallel_size", "expert_model_parallel_size", "bf16", "fp16"),
)


def build_trainer(
    providers: Providers, settings: Settings, args: argparse.Namespace, device: Device, output: MegatronOutput
) -> Trainer:
    weight = settings.max_z_loss_coeff
    max_z = MaxZ(weight, "cuda" if device.is_gpu else "cpu") if weight else None
    with output.captured():
        build = chunk_builder(providers, settings, args, device, output, max_z)
        trainer = Trainer(build, providers.forward_step, read_batch)
    is_local = settings.transformer_impl == "local"
    if settings.optimizer == "adam":
        use_adamw(trainer.optimizer, settings)
    if settings.te_fp8 and is_local:
        trainer.around_step = weights_cast_once
    if settings.optimizer == "muon":
        use_muon(trainer.optimizer, trainer.models, 0.95 if settings.muon_momentum is None else settings.muon_momentum)
    if max_z:
        trainer.further_metrics = max_z.take
    return trainer


def chunk_builder(
    providers: Providers,
    settings: Settings,
    args: argparse.Namespace,
    device: Device,
    output: MegatronOutput,
    max_z: MaxZ | None = None,
) -> Callable[..., torch.nn.Module]:
    def provide(pre_process: bool, post_process: bool, **offered: Any) -> Any:
        with output.released(), kernel_set(settings, device), shards_drawn_in_place(), _missing_te_named(device):
            return call(providers.model, pre_process, post_process, **offered)

    return partial(_build_chunk, provide, settings, args, max_z)


@contextmanager
def _missing_te_named(device: Device) -> Iterator[None]:
    """Without TE, Megatron's TE layers are mocks, which fail in ways that say nothing. Without a GPU, so do TE's."""
    try:
        yield
    except Exception as error:
        modules = [frame.f_globals["__name__"] for frame, _ in traceback.walk_tb(error.__traceback__)]
        is_tes = modules[-1] == "unittest.mock" or any("transformer_engine" in name for name in modules)
        if device.has_te or not is_tes:
            raise
        raise ConfigError(
            Problem(
                f"The model provider builds Transformer Engine's layers, and that {te_problem() or 'needs a GPU'}.",
                "Use get_gpt_layer_local_spec, or choose the spec by get_args().transformer_impl.",
            )
        ) from error


def _build_chunk(
    provide: Callable[..., Any], settings: Settings, args: argparse.Namespace, max_z: MaxZ | None, **offered: Any
) -> torch.nn.Module:
    config = offered["config"]
    with DrawLog(config.params_dtype) as draws:
        model = provide(**offered)
    if not isinstance(model, torch.nn.Module):
        raise ConfigError(Problem(f"The model provider returned {type(model).__name__}.", "Return a torch.nn.Module."))
    _complete(model, config, offered["pg_collection"])
    _check_config(model.config, config)

    gpt = next((module for module in model.modules() if isinstance(module, GPTModel)), None)
    # `get_batch` checks ids against this. Of another kind of model, the engine does not know it.
    args.token_id_limit = gpt and predicted_ids(gpt, args.vocab_size, args.padded_vocab_size)
    use_te_checkpoint_keys(model)
    redraw(model, draws, args.seed, args.token_id_limit or 2**62)
    install_head(model, args.vocab_size, args.padded_vocab_size, settings.normalize_output_layer, max_z)
    amend(model, settings)
    mend_experts(model)
    for holder in (model.config, *model.modules()):  # a config made by hand, and the routers that copied it
        if hasattr(holder, "calculate_per_token_loss"):
            holder.calculate_per_token_loss = True
    return model


def _complete(model: Any, config: Any, pg_collection: Any) -> None:
    """Adds what Megatron expects of a model to one that is a plain torch module."""
    if not hasattr(model, "set_input_tensor") and config.pipeline_model_parallel_size > 1:
        raise ConfigError(Problem("With pp > 1 the model needs a set_input_tensor method.", "Add one, or use pp=1."))
    expected = {
        "config": config,
        "pg_collection": pg_collection,
        "set_input_tensor": lambda _: None,
        "sharded_state_dict": partial(MegatronModule.sharded_state_dict, model),
    }
    for name, value in expected.items():
        if not hasattr(model, name):
            setattr(model, name, value)


def _check_config(own: Any, run: Any) -> None:
    if not hasattr(own, "tensor_model_parallel_size"):
        raise ConfigError(
            Problem(
                f"The model's `config` is a {type(own).__name__}, where Megatron expects its TransformerConfig.",
                "Wrap the model in a torch.nn.Module that has no `config`.",
            )
        )
    raise_if_any(
        Problem(
            f"The model's own config has {name}={getattr(own, name)}, but the run has {getattr(run, name)}.",
            "Build the model from the `config` that the provider is offered.",
            keywords=[name],
        )
        for name in _MUST_MATCH
        if getattr(own, name) != getattr(run, name)
    )
