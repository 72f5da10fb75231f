"""PyTorch's fused AdamW in place of the optimizer that Megatron chose by what happens to import."""

from typing import Any

import torch

from pretrain_engine.runtime.optimizer_parts import parts


def start_adam_state(optimizer: Any) -> None:
    """For the optimizer that Megatron chose. It cannot be saved until a step succeeds, or this is called."""
    for part in parts(optimizer):
        part.init_state_fn(part.optimizer)


def use_fused_adamw(optimizer: Any) -> None:
    for part in parts(optimizer):
        groups = [group | {"fused": True, "foreach": None} for group in part.optimizer.param_groups]
        part.optimizer = adamw = torch.optim.AdamW(groups, fused=True)
        # Megatron cannot save a torch optimizer whose state is empty, as it is until a step succeeds.
        for master in (master for group in adamw.param_groups for master in group["params"]):
            adamw.state[master] = {
                "step": torch.zeros((), dtype=torch.float32, device=master.device),
                "exp_avg": torch.zeros_like(master),
                "exp_avg_sq": torch.zeros_like(master),
            }
