"""Micro-batches that are read before the passes that take them, since a graph reads only from fixed memory."""

from collections.abc import Iterator
from typing import Any

import torch

from pretrain_engine.config.errors import ConfigError, Problem

type Batch = dict[str, Any]
type Span = list[list[Batch] | None]  # for each model chunk, the micro-batches of one replay


class ReadBatches:
    """What a forward step gets in place of a data iterator. `get_batch` takes from it."""

    def __init__(self, batches: Iterator[Batch]) -> None:
        self._batches = batches

    def take(self) -> Batch:
        return dict(next(self._batches))  # a forward step may change its dict

    def __next__(self) -> Any:
        raise ConfigError(
            Problem(
                "With cuda_graph_impl='full_iteration', the forward step must take its batch from `get_batch`.",
                "Call that, or use cuda_graph_impl='transformer_engine'.",
                keywords=["cuda_graph_impl"],
            )
        )


def copied(span: Span, into: Span | None) -> Span:
    """The span in the memory of `into`, or in new memory."""
    if into is None:
        into = [None if each is None else [_like(batch) for batch in each] for each in span]
    for targets, sources in zip(into, span, strict=True):
        for target, source in zip(targets or (), sources or (), strict=True):
            for key, tensor in target.items():
                if tensor is not None:
                    tensor.copy_(source[key])
    return into


def _like(batch: Batch) -> Batch:
    return {key: None if tensor is None else torch.empty_like(tensor) for key, tensor in batch.items()}
