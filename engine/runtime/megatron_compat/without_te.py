"""Has Megatron on a CPU do without Transformer Engine and Apex, where they are installed.

It takes their optimizers, gradient norms and router GEMM whenever they import, whatever `transformer_impl` says.
"""

from collections.abc import Iterator
from typing import Any

import torch
from megatron.core import optimizer, utils
from megatron.core.optimizer import clip_grads, distrib_optimizer
from megatron.core.optimizer import optimizer as wrappers
from megatron.core.transformer.moe import moe_utils
from megatron.training.utils import common_utils

from pretrain_engine.runtime.norms import squared_norm


def _total_norm(_chunk_size: int, _flag: Any, lists: list[list[torch.Tensor]], *_: Any) -> tuple[torch.Tensor, None]:
    """Megatron's own reads low on large tensors, and so clips less on a layout that splits them less."""
    return torch.stack(list(map(squared_norm, lists[0]))).sum().sqrt().float().reshape(1), None


def torch_kernels() -> Iterator[tuple[Any, str, Any]]:
    """What Megatron's own imports fall back to."""
    yield optimizer, "Adam", torch.optim.AdamW
    yield optimizer, "SGD", torch.optim.SGD
    yield optimizer, "USING_PYTORCH_OPTIMIZER", True
    yield distrib_optimizer, "Adam", torch.optim.Adam
    for name in ("HAVE_APEX_OR_TE", "USING_TE_OPTIMIZER", "USING_APEX_OPTIMIZER"):
        yield distrib_optimizer, name, False
    for module in (clip_grads, wrappers, common_utils):
        yield module, "multi_tensor_applier", utils.local_multi_tensor_applier
    for module in (clip_grads, wrappers):
        yield module, "multi_tensor_scale_impl", utils.local_multi_tensor_scale
    yield clip_grads, "multi_tensor_scale_tensor_impl", None
    yield clip_grads, "l2_norm_impl", _total_norm
    yield common_utils, "multi_tensor_l2norm", utils.local_multi_tensor_l2_norm
    yield moe_utils, "te_general_gemm", None
