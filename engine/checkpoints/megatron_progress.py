"""How far the job that wrote a checkpoint of stock Megatron's had come, so that a run can go on from there."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from pretrain_engine.checkpoints.megatron_args import arguments_in, common_state
from pretrain_engine.checkpoints.metadata import OF_MEGATRON, CheckpointMetadata
from pretrain_engine.checkpoints.tensors import reading, stored_entries
from pretrain_engine.config.errors import ConfigError, Problem
from pretrain_engine.config.text_method import TEXT_METHOD

# A run says where its own keywords differ from these.
_COMPARED = """
    global_batch_size seq_length optimizer lr min_lr lr_decay_style lr_decay_iters lr_decay_samples weight_decay
""".split()


def read(folder: Path) -> CheckpointMetadata:
    common = common_state(folder)
    args = arguments_in(common)
    if not (args.get("global_batch_size") and args.get("seq_length") and "iteration" in common):
        cause = f"{folder} does not say in plain data how far its job had come."
        raise ConfigError(Problem(cause, "Pass it as pretrained_checkpoint to take its weights."))
    iteration = int(common["iteration"])
    samples = _consumed_samples(folder, args)
    updated_samples = common.get("opt_param_scheduler", {}).get("num_steps", samples)  # without skipped steps
    updates = iteration - (samples - updated_samples) // args["global_batch_size"]
    keywords = {name: args[name] for name in _COMPARED if args.get(name) is not None}
    if args.get("lr_warmup_iters"):
        keywords["lr_warmup_iters"] = args["lr_warmup_iters"]
    has_moments = any(key.startswith("optimizer.state.exp_avg_sq.") for key in stored_entries(folder))
    return CheckpointMetadata(
        iteration=iteration,
        loss=None,
        consumed_samples=samples,
        consumed_tokens=samples * args["seq_length"],
        keywords=keywords,
        device="",  # so its random state is left alone
        model={},
        tokenizer=None,
        data={"trims_text": True, "text_method": TEXT_METHOD, "routes_padding": False},
        counters={
            "schedule_steps": updates,
            "schedule_samples": updated_samples,
            "schedule_origin": [0, 0, 0],
            "skipped_in_a_row": 0,
            "began": [0, 0, 0],
            "optimizer_steps": next(_adams_steps(common.get("optimizer")), updates),
            "loss_scale": None,  # Megatron's is for a mean over tokens, and the engine's for their sum
            "has_moments": has_moments and args.get("optimizer") == "adam",
        },
        format_version=OF_MEGATRON,
    )


def _consumed_samples(folder: Path, args: dict[str, Any]) -> int:
    """Newer releases keep the count in a file of its own."""
    if not (folder / "train_state.pt").exists():
        return int(args["consumed_train_samples"])
    with reading(folder):
        return int(torch.load(folder / "train_state.pt", "cpu", weights_only=True)["consumed_train_samples"])


def _adams_steps(state: Any) -> Iterator[int]:
    """Where the count lies depends on the optimizer's class and on the layout."""
    if isinstance(state, dict):
        for name, value in state.items():
            if name in ("step", "common_step") and value is not None:
                yield int(value)
            else:
                yield from _adams_steps(value)
    elif isinstance(state, list):
        for value in state:
            yield from _adams_steps(value)
