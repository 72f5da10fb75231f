"""What Megatron's own loop does for `cuda_graph_impl`. With `local`, the layers capture themselves."""

from collections.abc import Callable, Iterator
from typing import Any

from megatron.core.full_cuda_graph import FullCudaGraphWrapper
from megatron.core.transformer import cuda_graphs
from megatron.training import get_args

from pretrain_engine.config.errors import ConfigError, Problem
from pretrain_engine.runtime.chunks import Batches
from pretrain_engine.runtime.megatron_compat import internal_state

type Schedule = Callable[..., Any]
type BatchReader = Callable[[Iterator[Any]], dict[str, Any]]


class StaticBatches:
    """A step's micro-batches, which already lie in the memory that a graph reads. `get_batch` takes them."""

    def __init__(self, batches: Iterator[dict[str, Any]]) -> None:
        self._batches = batches

    def take(self) -> dict[str, Any]:
        return next(self._batches)

    def __next__(self) -> Any:
        raise ConfigError(
            Problem(
                "With cuda_graph_impl='full_iteration', the forward step must take its batch from `get_batch`.",
                "Call that, or use cuda_graph_impl='transformer_engine'.",
                keywords=["cuda_graph_impl"],
            )
        )


class CudaGraphs:
    def __init__(self, chunks: list[Any], config: Any, optimizer: Any, read_batch: BatchReader) -> None:
        self._chunks = chunks
        self._kind = config.cuda_graph_impl
        self._warmup_steps = config.cuda_graph_warmup_steps
        self._read_batch = read_batch
        self._steps = 0
        self._whole_step: Any = None
        self._layers: Any = None
        if self._kind == "local":
            for chunk in chunks:
                internal_state.replay_in_training_only(chunk)
        if self._kind == "transformer_engine":
            args = get_args()
            self._layers = cuda_graphs.TECudaGraphHelper(
                chunks, config, args.seq_length, args.micro_batch_size, [optimizer]
            )

    def before_step(self) -> None:
        if self._layers and self._steps == self._warmup_steps:
            self._capture_layers()
        if self._kind == "full_iteration":
            self._expect_a_gather()
        self._steps += 1

    def _capture_layers(self) -> None:
        """TE captures no module that has a hook, so the weights' gather is awaited from outside each graph."""
        hooked = [chunk for chunk in self._chunks if chunk.use_forward_hook]
        for chunk in hooked:
            chunk.disable_forward_pre_hook(param_sync=False)
        self._layers.create_cudagraphs()
        for chunk in hooked:
            chunk.enable_forward_pre_hook()
        if hooked:
            self._layers.cuda_graph_set_manual_hooks()

    def _expect_a_gather(self) -> None:
        """After a validation the weights are whole. A step captured then would never gather them again."""
        for chunk in self._chunks:
            internal_state.expect_a_weight_gather(chunk)

    def around(self, schedule: Schedule) -> Schedule:
        """Megatron's forward and backward passes of a whole step."""
        if self._kind != "full_iteration":
            return schedule

        def on_static_batches(data_iterator: list[Any], **options: Any) -> Any:
            static = [None if each is None else StaticBatches(each) for each in data_iterator]
            return schedule(data_iterator=static if len(static) > 1 else static[0], **options)

        def replayed(data_iterator: Batches | Iterator[Any] | None, **options: Any) -> Any:
            feeds = data_iterator if isinstance(data_iterator, list) else [data_iterator]
            return self._whole_step(
                data_iterator=[None if each is None else self._read(each) for each in feeds], **options
            )

        self._whole_step = self._whole_step or FullCudaGraphWrapper(on_static_batches, self._warmup_steps)
        return replayed

    def _read(self, feed: Iterator[Any]) -> Iterator[dict[str, Any]]:
        while True:
            yield self._read_batch(feed)

    def close(self) -> None:
        """Megatron keeps its graphs for the process, where the next run would replay them."""
        if self._layers and self._layers.graphs_created():
            self._layers.delete_cuda_graphs()
        if self._kind == "local":
            cuda_graphs.delete_cuda_graphs()
            internal_state.forget_the_capture_stream()
        if self._kind == "full_iteration":
            FullCudaGraphWrapper.reset_cuda_graph()
            for buffers in self._whole_step.static_loader.static_buffers.values() if self._whole_step else ():
                buffers.clear()
