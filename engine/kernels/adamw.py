"""PyTorch's fused AdamW in place of the optimizer that Megatron chose by what happens to import."""

from typing import Any

import torch

from pretrain_engine.runtime.optimizer_parts import parts


def use_fused_adamw(optimizer: Any) -> None:
    for part in parts(optimizer):
        groups = [group | {"fused": True, "foreach": None} for group in part.optimizer.param_groups]
        part.optimizer = torch.optim.AdamW(groups, fused=True)
