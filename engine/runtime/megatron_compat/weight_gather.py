"""Has the overlapped gather end before a weight is read, also where its module is never called.

DDP waits for a weight's gather when the module that owns it is called. But Megatron reads an overlapped shared
expert's gate without that call, and so does a user's `ParameterList`, or `F.linear(x, self.proj.weight)`. They would
read the last step's values. The first step waits for all weights at once, and shows which modules are called.
From then on, the weights of any other are awaited by the nearest module around it that is.
"""

from collections import defaultdict
from typing import Any

import torch


class GatherWaits:
    def __init__(self, chunk: Any) -> None:
        self._model = chunk.module
        self._wait_for = chunk._make_forward_pre_hook()
        self._called: dict[torch.nn.Module, None] | None = {}  # in their order, until the first step is over
        self._uncalled_in: dict[torch.nn.Module, list[torch.nn.Module]] = {}
        chunk.disable_forward_pre_hook(param_sync=False)
        chunk._make_forward_pre_hook = lambda: self._before_call  # CUDA graphs take theirs from it too
        chunk.enable_forward_pre_hook()
        for module, handle in chunk.remove_forward_pre_hook_handles.items():
            module._forward_pre_hooks.move_to_end(handle.id, last=False)  # a user's hook may read the weights

    def _before_call(self, module: torch.nn.Module, *_: Any) -> None:
        if self._called is not None and module.training:
            if not self._called:  # Megatron fails in the next step on a gather that nothing has waited for
                for each in self._model.modules():
                    self._wait_for(each)
            self._called[module] = None
        self._wait_for(module)
        for uncalled in self._uncalled_in.get(module, ()):
            self._wait_for(uncalled)

    def after_step(self) -> None:
        called = self._called
        if not called:
            return
        self._called = None
        uncalled_in = defaultdict(list)

        def visit(module: torch.nn.Module, nearest_called: torch.nn.Module) -> None:
            if module in called:
                nearest_called = module
            elif list(module.parameters(recurse=False)):
                uncalled_in[nearest_called].append(module)
            for child in module.children():
                visit(child, nearest_called)

        visit(self._model, next(iter(called)))  # a schedule plan calls the layers' parts, and not the model
        self._uncalled_in = dict(uncalled_in)
