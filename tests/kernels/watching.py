from collections import Counter

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Watch(TorchDispatchMode):
    """Counts operations, notes the largest memory that one returns, and refuses a mix of devices."""

    def __init__(self):
        super().__init__()
        self.calls = Counter()
        self.largest = 0  # in elements

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        self.calls[name] += 1
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf) and leaf.dim()]
        assert len({tensor.device for tensor in tensors}) <= 1, f"{name} mixes devices"
        if func is torch.ops.aten.addmm.dtype_out:  # CUDA's alone, and torch's meta rule for it is broken
            added, a, b, dtype = args
            assert (a @ b).shape == added.shape == kwargs["out"].shape
            assert added.dtype == dtype == kwargs["out"].dtype
            return kwargs["out"]
        result = func(*args, **(kwargs or {}))
        for tensor in filter(torch.is_tensor, tree_leaves(result)):
            if not tensor.is_sparse:
                self.largest = max(self.largest, tensor.untyped_storage().nbytes() // tensor.element_size())
        return result
