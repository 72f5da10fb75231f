"""After each update, scales the queries and keys of a head whose largest attention logit has passed a threshold.

Megatron's own needs Transformer Engine's kernel, and whole weights on each replica. Here the largest logit is computed
beside any kernel, and each rank scales the rows that its optimizer holds.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state

from pretrain_engine.config.errors import ConfigError, Problem
from pretrain_engine.config.keywords import Settings
from pretrain_engine.kernels import zigzag
from pretrain_engine.optim.hidden_matrices import attention_parts
from pretrain_engine.runtime.optimizer_parts import owned_pieces, parts
from pretrain_engine.runtime.shards import entries_by_tensor
from pretrain_engine.runtime.spans import Placed, place

METRIC = "max_attention_logit"
_SCORES_AT_ONCE = 2**24


class LogitClipping:
    """Every rank must make it, after the run's optimizer is in place."""

    def __init__(self, optimizer: Any, models: list[Any], s: Settings) -> None:
        self._threshold = s.value("qk_clip_threshold")
        self._alpha = s.value("qk_clip_alpha")
        self._layers = [each for model in models for each in model.modules() if hasattr(each, "core_attention")]
        self._largest = torch.zeros(len(self._layers), s.num_attention_heads, device=torch.cuda.current_device())
        self._is_watching = False
        self._is_reduced = False
        self._projections: dict[Any, tuple[int, str]] = {}  # each parameter's layer, and its projection's name there
        for number, layer in enumerate(self._layers):
            if not attention_parts(layer):
                cause = f"qk_clip=True cannot tell the queries and keys of {type(layer).__name__}."
                raise ConfigError(Problem(cause, "Remove it.", keywords=["qk_clip"]))
            layer.core_attention.register_forward_pre_hook(partial(self._note, number))
            for name in attention_parts(layer):
                own = getattr(layer, name).named_parameters()
                self._projections |= {each: (number, name) for kind, each in own if kind in ("weight", "bias")}
        entries = entries_by_tensor(models)
        for part in parts(optimizer):
            pieces = [each for each in owned_pieces(part, models) if each.parameter in self._projections]
            # Inside Megatron's step, so before it copies the master weights into the model and gathers them.
            part.optimizer.step = partial(self._step_and_clip, part.optimizer.step, place(pieces, entries))

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Around a training step."""
        self._largest.zero_()
        self._is_reduced = False
        self._is_watching = True
        try:
            yield
        finally:
            self._is_watching = False

    def take(self) -> dict[str, torch.Tensor]:
        """Every rank must call it."""
        largest = self._largest.max() if self._layers else self._largest.new_zeros(())
        dist.all_reduce(largest, dist.ReduceOp.MAX)
        return {METRIC: largest}

    @torch.no_grad()
    def _note(self, number: int, core: Any, inputs: tuple[Any, ...]) -> None:
        if not self._is_watching:
            return
        layer = self._layers[number]
        query, key = (each if each.dim() == 4 else each.unsqueeze(1) for each in inputs[:2])
        holders = (getattr(layer, "spec", None), layer, core, layer.config)
        scale = next(filter(None, (getattr(each, "softmax_scale", None) for each in holders)), query.size(-1) ** -0.5)
        heads = query.size(2)
        own = self._largest[number].narrow(0, heads * parallel_state.get_tensor_model_parallel_rank(), heads)
        torch.maximum(own, largest_causal_scores(query, key) * scale, out=own)

    @torch.no_grad()
    def _step_and_clip(self, step: Callable[[], Any], placed: list[Placed]) -> None:
        step()
        if self._layers and not self._is_reduced:
            stage = parallel_state.get_tensor_and_data_parallel_group(with_context_parallel=True)
            dist.all_reduce(self._largest, dist.ReduceOp.MAX, stage)
            self._is_reduced = True
        for each in placed:
            factors = self._row_factors(*self._projections[each.piece.parameter])
            for box, span in each.boxes or ():
                rows = factors.narrow(0, int(box.global_offset[box.prepend_axis_num]), box.local_shape[0])
                each.piece.master.view(-1)[span].view(len(rows), -1).mul_(rows.unsqueeze(1))

    def _row_factors(self, number: int, name: str) -> torch.Tensor:
        """For the whole projection. A head's logits shrink by the product of its query's and its key's."""
        layer = self._layers[number]
        sizes = attention_parts(layer)[name]
        largest = self._largest[number]
        if name == "linear_qkv":  # heads that share a key go by the largest among them
            largest = largest.view(layer.config.num_query_groups, -1).amax(1)
            powers = [self._alpha, *[0.0] * (len(sizes) - 3), 1 - self._alpha, 0.0]
        elif name == "linear_kv_up_proj":
            powers = [1 - self._alpha, 0.0]
        else:  # all heads share the key's part with RoPE, so the query's takes the whole factor
            powers = [self._alpha, 1.0]
        shrinking = self._threshold / largest.clamp(min=self._threshold).unsqueeze(1)
        return torch.cat(
            [(shrinking**power).expand(-1, size) for power, size in zip(powers, sizes, strict=True)], 1
        ).view(-1)


def largest_causal_scores(query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
    """Of each head, over all pairs whose key is not after its query. Both are [sequence, batch, heads, head size]."""
    group = parallel_state.get_context_parallel_group()
    positions = torch.arange(len(query) * group.size(), device=query.device)
    own_positions = positions
    if group.size() > 1:
        gathered = key.new_empty(len(positions), *key.shape[1:])
        dist.all_gather_into_tensor(gathered, key.contiguous(), group)
        key = zigzag.in_order(gathered, group.size())
        own_positions = zigzag.by_rank(positions, group.size()).chunk(group.size())[group.rank()]
    dtype = query.dtype if query.is_cuda and query.dtype != torch.float16 else torch.float32
    queries = query.to(dtype).unflatten(2, (key.size(2), -1)).permute(1, 2, 3, 0, 4)  # [batch, key head, head, ...]
    keys = key.to(dtype).permute(1, 2, 3, 0).unsqueeze(2)
    block = max(1, _SCORES_AT_ONCE // (len(key) * query.size(1) * query.size(2)))
    largest = []
    for some, their_positions in zip(queries.split(block, 3), own_positions.split(block), strict=True):
        scores = (some @ keys).masked_fill_(positions > their_positions.unsqueeze(1), -torch.inf)
        largest.append(scores.amax((0, 3, 4)).flatten())
    return torch.stack(largest).amax(0).float()
