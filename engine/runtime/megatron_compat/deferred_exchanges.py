"""Lets a step consist of several calls of Megatron's schedule, which would end each by summing the gradients."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from megatron.core.utils import get_model_config

_STARTED_BY_THE_SCHEDULE = ("no_sync_func", "grad_sync_func", "param_sync_func")


class Exchanges:
    """Stands in for `finalize_model_grads`, and calls it later."""

    def __init__(self, chunks: list[Any], finalize: Callable[..., None]) -> None:
        self._chunks = chunks
        self._finalize = finalize
        self.tokens: torch.Tensor | None = None  # the predicted ones of the schedule's last call

    def put_off(self, _chunks: Any, tokens: torch.Tensor, **_: Any) -> None:
        self.tokens = tokens

    def finish(self, tokens: torch.Tensor) -> None:
        """DDP starts a bucket's sum by itself here, as long as no backward pass has ever reported one as ready."""
        self._finalize(self._chunks, tokens)


@contextmanager
def around_spans(chunks: list[Any]) -> Iterator[Exchanges]:
    """Inside, the weights are whole, and DDP exchanges nothing."""
    for chunk in chunks:
        _gather_weights(chunk)
    config = get_model_config(chunks[0])  # the one that the schedules read
    exchanges = Exchanges(chunks, config.finalize_model_grads_func)
    changes = dict.fromkeys(_STARTED_BY_THE_SCHEDULE) | {"finalize_model_grads_func": exchanges.put_off}
    with ExitStack() as stack:
        stack.callback(vars(config).update, {name: getattr(config, name) for name in changes})
        vars(config).update(changes)
        for chunk in chunks:
            stack.enter_context(chunk.no_sync())
        yield exchanges


def _gather_weights(chunk: Any) -> None:
    """Only those that a validation has not gathered already, and whose gather the optimizer has not begun."""
    if chunk.use_forward_hook:
        with torch.no_grad():
            for buckets in chunk.bucket_groups + chunk.expert_parallel_bucket_groups:
                if buckets.param_sync_via_bucket_group:
                    buckets.finish_param_sync(skip_next_bucket_dispatch=True)
