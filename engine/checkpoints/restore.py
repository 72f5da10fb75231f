"""Loads a checkpoint into a live model and optimizer, on any layout.

Only weights, master weights, moments, step counts, the loss scale and random state are taken.
Megatron's own loader also restores the optimizer's parameter groups, which undoes a changed
learning rate or beta, fails when the number of optimizers changes with ep, and gives all parameters
of a torch optimizer one shared step counter, which each of them then advances.
"""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing.mapping import ShardedObject
from megatron.core.dist_checkpointing.optimizer import make_sharded_optimizer_tensor

from pretrain_engine.checkpoints.description import Description
from pretrain_engine.checkpoints.tensors import is_weight, reading, stored_entries
from pretrain_engine.config.keywords import Settings
from pretrain_engine.runtime import megatron_files
from pretrain_engine.runtime.optimizer_parts import owned_pieces, parts
from pretrain_engine.runtime.patches.common_state import without_common_state
from pretrain_engine.runtime.shards import sharded_state, shards_of, tensor_entries
from pretrain_engine.runtime.trainer import Trainer

_MASTER_KINDS = ("param", "fp32_param")  # as the distributed optimizer and the plain one name it
_STATE_KINDS = {"adam": ("exp_avg", "exp_avg_sq"), "sgd": ("momentum_buffer",)}
_TE_UNPICKLES = "NVTE_ALLOW_UNSAFE_PICKLE_EXTRA_STATE"


def counters(trainer: Trainer, global_batch_size: int) -> dict[str, Any]:
    """What `restore` needs beside tensors. A rank without optimizer state reports 0 steps."""
    optimizers = parts(trainer.optimizer)
    holders = [
        holder for part in optimizers for holder in (*part.optimizer.param_groups, *part.optimizer.state.values())
    ]
    scaler = next((part.grad_scaler for part in optimizers if getattr(part, "grad_scaler", None)), None)
    return {
        "schedule_steps": trainer.scheduler.num_steps // global_batch_size,
        "optimizer_steps": int(next((holder["step"] for holder in holders if holder.get("step") is not None), 0)),
        "loss_scale": scaler and {name: float(value) for name, value in scaler.state_dict().items()},
    }


def tensor_problems(folder: Path, trainer: Trainer) -> Iterator[str]:
    """Where this rank's part of the model and the checkpoint differ."""
    stored = stored_entries(folder)
    for model in trainer.models:
        for shard in (shard for entry in tensor_entries(model) for shard in shards_of(entry)):
            skipped = int(shard.allow_shape_mismatch)  # vocabulary padding follows the layout
            if shard.key not in stored:
                yield f"The model has {shard.key}, which {folder} lacks. Use the model that it was trained with."
            elif (size := tuple(stored[shard.key].size))[skipped:] != tuple(shard.global_shape)[skipped:]:
                yield (
                    f"{shard.key} is {tuple(shard.global_shape)} in the model, but {size} in {folder}. "
                    "Use the model that it was trained with."
                )


def unused_tensors(folder: Path, model_keys: set[str]) -> Iterator[str]:
    for key, entry in stored_entries(folder).items():
        if is_weight(key, entry) and key not in model_keys:
            yield f"{folder} has {key}, which the model lacks. Use the model that it was trained with."


@torch.no_grad()
def restore(folder: Path, saved: Description, trainer: Trainer, settings: Settings) -> list[str]:
    """Every rank must call it. Returns a line for each thing that could not be taken over."""
    stored = stored_entries(folder)
    notes = []
    same_kernels = all(saved.keywords[name] == getattr(settings, name) for name in ("transformer_impl", "te_fp8"))
    if saved.keywords.get("fp8_recipe") == "delayed" and os.environ.get(_TE_UNPICKLES) != "1":
        same_kernels = False
        notes.append(f"FP8's delayed scales start fresh. TE loads their pickle only with {_TE_UNPICKLES}=1.")
    for model in trainer.models:
        request = {
            name: entry
            for name, entry in sharded_state(model).items()
            # Extra state is a kernel set's own, such as TE's FP8 scales.
            if "_extra_state" not in name or (same_kernels and _stored_key(entry) in stored)
        }
        model.load_state_dict(_load(request, folder), strict=False)
    trainer.optimizer.reload_model_params()

    if saved.keywords["no_save_optim"] or settings.no_load_optim or saved.keywords["optimizer"] != settings.optimizer:
        notes.append("The optimizer's state is not taken over: it starts fresh.")
    else:
        _restore_optimizer(folder, saved, trainer, stored)
    trainer.scheduler.step(increment=saved.counters["schedule_steps"] * settings.global_batch_size)
    trainer.gather_weights()

    random_state = megatron_files.random_state_request()
    same_device = saved.device == ("cuda" if torch.cuda.is_available() else "cpu")
    if same_device and random_state.unique_key in stored and not settings.no_load_rng:
        megatron_files.set_random_state(_load({"random": random_state}, folder)["random"])
    elif settings.attention_dropout or settings.hidden_dropout:
        notes.append("The random state is not taken over, so dropout differs from an unbroken run's.")
    trainer.set_position(saved.iteration, saved.consumed_samples)
    return notes


def _stored_key(entry: Any) -> str | None:
    return entry.unique_key if isinstance(entry, ShardedObject) else getattr(entry, "key", None)


def _load(request: dict[Any, Any], folder: Path) -> dict[Any, Any]:
    # Each rank asks for what it holds, so together they need not cover the checkpoint exactly once.
    with reading(folder), without_common_state():
        loaded = dist_checkpointing.load({"request": request}, str(folder), validate_access_integrity=False)
    state: dict[Any, Any] = loaded.get("request", {})
    return state


def _restore_optimizer(folder: Path, saved: Description, trainer: Trainer, stored: dict[str, Any]) -> None:
    entries = {id(entry.data): entry for model in trainer.models for entry in tensor_entries(model)}
    pieces = list(owned_pieces(trainer.optimizer, trainer.models))
    request = {}
    for number, piece in enumerate(pieces):
        entry = entries[id(piece.parameter)]
        for kind in (*_MASTER_KINDS, *_STATE_KINDS[saved.keywords["optimizer"]]):
            if f"optimizer.state.{kind}.{entry.key}" in stored:
                on_host = torch.zeros(piece.parameter.shape, dtype=torch.float32)
                request[f"{kind} {number}"] = make_sharded_optimizer_tensor(entry, on_host, f"optimizer.state.{kind}")

    steps = saved.counters["optimizer_steps"]
    for name, whole in _load(request, folder).items():
        kind, number_text = name.split()
        piece = pieces[int(number_text)]
        values = whole.flatten()[piece.span].view_as(piece.master)
        if kind in _MASTER_KINDS:
            piece.master.copy_(values)
            continue
        state = piece.inner.state[piece.master]
        state[kind] = values.to(piece.master.device, copy=True)
        if isinstance(piece.inner, torch.optim.Adam | torch.optim.AdamW):
            is_fused = piece.inner.defaults.get("fused")
            state["step"] = torch.tensor(float(steps), device=piece.master.device if is_fused else "cpu")

    for part in parts(trainer.optimizer):
        if type(part.optimizer).__name__ == "FusedAdam":  # TE's and Apex's count steps by group
            for group in part.optimizer.param_groups:
                group["step"] = steps
        if (scale := saved.counters["loss_scale"]) and getattr(part, "grad_scaler", None):
            trackers = {name: int(value) for name, value in scale.items()}
            part.grad_scaler.load_state_dict(trackers | {"scale": torch.tensor([scale["scale"]])})
