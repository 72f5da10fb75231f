"""CUDA graphs on a CPU, and the generators that go with them.

A capture records torch's operations with their very tensors, and leaves all memory as it was. A replay runs them
again, and none of the Python around them. So what a real graph would freeze is frozen here too.
"""

from collections import defaultdict
from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

REPLAYS = []  # each one's number of operations
_capturing = []


def _memory_of(tensor):
    """Stays on the tensor's memory, whatever its owner later assigns to `.data`."""
    return tensor.data if type(tensor) in (torch.Tensor, torch.nn.Parameter) else tensor


def same_memory(tensors):
    """In the place of TE's references that do not keep a graph's memory from being used again."""
    return tree_map_only(torch.Tensor, _memory_of, tensors)


class _Recorder(TorchDispatchMode):
    def __init__(self, operations, outer=None):
        super().__init__()
        self.operations = operations
        self.overwritten = outer.overwritten if outer else []
        self.may_read = outer is not None

    @classmethod
    def ignore_compile_internals(cls):
        """Otherwise torch would run a compiled layer eagerly from its capture on, which it does not on a GPU."""
        return True

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if set(types) - {
            torch.Tensor,
            torch.nn.Parameter,
        }:  # TE's FP8 tensors: their own dispatch leads to plain operations
            return NotImplemented
        if func is torch.ops.aten._local_scalar_dense.default and args[0].dim() > 0 and not self.may_read:
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        named = dict(zip((each.name for each in func._schema.arguments), args, strict=False)) | kwargs
        for argument in func._schema.arguments:
            if argument.alias_info and argument.alias_info.is_write:
                written = filter(torch.is_tensor, tree_leaves(named.get(argument.name)))
                self.overwritten += [(_memory_of(each), each.clone()) for each in written]
        if func.namespace == "pretrain_engine":  # one of our own, whose Python stands for a GPU's single kernel
            with _Recorder([], self):
                result = func.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args, **kwargs)
            self.operations.append((func, args, kwargs, same_memory(result)))  # it reads its weight's attributes
            return result
        result = func(*args, **kwargs)
        if not func.is_view and "empty" not in func.__name__ and torch.Tag.inplace_view not in func.tags:
            self.operations.append((func, *tree_map_only(torch.Tensor, _memory_of, (args, kwargs, result))))
        return result


class CUDAGraph:
    def __init__(self):
        self.operations = []

    @torch.no_grad()
    def replay(self):
        REPLAYS.append(len(self.operations))
        for func, args, kwargs, result in self.operations:
            made = tree_leaves(func(*args, **kwargs))
            for new in made:
                if isinstance(new, torch.ScriptObject):  # a collective's handle
                    new.wait()
            for old, new in zip(tree_leaves(result), made, strict=True):
                if torch.is_tensor(old) and old is not new and not old.is_sparse:
                    old.copy_(new)

    def reset(self):
        self.operations = []

    def register_generator_state(self, state):
        pass

    def pool(self):
        return (0, 0)


@contextmanager
def graph(cuda_graph, **options):
    random_state = torch.get_rng_state()
    _capturing.append(cuda_graph)
    try:
        with _Recorder(cuda_graph.operations) as recorder:
            yield
    finally:
        _capturing.pop()
        with torch.no_grad():
            for memory, before in reversed(recorder.overwritten):
                memory.copy_(before)
        torch.set_rng_state(random_state)


def as_one_operation(function, *args, **kwargs):
    """For a call whose inner operations have memory of their own, as gloo's collectives do."""
    if _capturing:
        _capturing[-1].operations.append((function, args, kwargs, None))
    else:
        function(*args, **kwargs)


class _State(torch.Generator):
    """A stream of random numbers. While it is the default generator's, its state is torch's own."""

    def get_state(self):
        return torch.get_rng_state() if self is _default.state else super().get_state()

    def set_state(self, state):
        return torch.set_rng_state(state) if self is _default.state else super().set_state(state)

    def graphsafe_get_state(self):
        return self

    def graphsafe_set_state(self, state):
        assert state is self


class _DefaultGenerator:
    def __init__(self):
        self.state = _State()

    def get_state(self):
        return torch.get_rng_state()

    def set_state(self, state):
        torch.set_rng_state(state)

    def clone_state(self):
        clone = _State()
        clone.set_state(torch.get_rng_state())
        return clone

    def graphsafe_get_state(self):
        return self.state

    def graphsafe_set_state(self, state):
        if _capturing:  # a real kernel keeps the generator that it was captured with
            _capturing[-1].operations.append((self.graphsafe_set_state, (state,), {}, None))
        with _disable_current_modes():
            leaving, arriving = self.state.get_state(), state.get_state()
            torch.Generator.set_state(self.state, leaving)
            self.state = state
            torch.set_rng_state(arriving)


_default = _DefaultGenerator()

CUDA = {
    "CUDAGraph": CUDAGraph,
    "graph": graph,
    "graph_pool_handle": lambda: (0, 0),
    "is_current_stream_capturing": lambda: bool(_capturing),
    "memory_stats": lambda: defaultdict(int),
    "mem_get_info": lambda: (2**36, 2**36),
    "reset_peak_memory_stats": lambda: None,
    "empty_cache": lambda: None,
    "get_sync_debug_mode": lambda: 0,
    "set_sync_debug_mode": lambda mode: None,
    "set_stream": lambda stream: None,
    "default_generators": defaultdict(lambda: _default),
}
