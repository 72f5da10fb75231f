"""The module `transformer_engine_torch`, put together from plain functions whose calls are counted."""

from collections import Counter
from functools import wraps
from types import ModuleType

import torch

from tests.te.stand_in import attention, fp8, gemm, layers, moe, optimizers
from tests.te.stand_in.enums import ENUMS

CALLS = Counter()
FAULTS = {}  # a kernel's name, and a function that a test puts around it: fault(kernel, *args, **kwargs)

_CLASSES = ("FP8TensorMeta", "CommOverlap", "CommOverlapP2P", "CommOverlapHelper")
_FACTS = {
    "get_cudnn_version": 92000,
    "get_cublasLt_version": 130000,
    "get_num_cublas_streams": 1,
    "get_stream_priority_range": (0, -1),
    "device_supports_multicast": True,
    "ubuf_built_with_mpi": False,
}
_KERNELS = attention.KERNELS | fp8.KERNELS | gemm.KERNELS | layers.KERNELS | moe.KERNELS | optimizers.KERNELS


def counted(kernels):
    def count(name, kernel):
        @wraps(kernel)
        def call(*args, **kwargs):
            CALLS[name] += 1
            return FAULTS[name](kernel, *args, **kwargs) if name in FAULTS else kernel(*args, **kwargs)

        return call

    return {name: count(name, kernel) for name, kernel in kernels.items()}


def module_of(name, kernels):
    module = ModuleType(name)
    vars(module).update(counted(kernels))
    return module


def _missing(name):
    """TE imports many kernels that no test reaches."""
    if name.startswith("_"):
        raise AttributeError(name)

    def kernel(*args, **kwargs):
        raise NotImplementedError(f"The stand-in lacks TE's {name}.")

    return kernel


def build():
    # Autograd does not see into a compiled kernel.
    module = module_of("transformer_engine_torch", {name: torch.no_grad()(each) for name, each in _KERNELS.items()})
    vars(module).update(ENUMS)
    vars(module).update({name: type(name, (), {"__init__": lambda *args, **kwargs: None}) for name in _CLASSES})
    vars(module).update({name: lambda value=value: value for name, value in _FACTS.items()})
    module.__getattr__ = _missing
    return module


def break_all():
    def no_gpu(kernel, *args, **kwargs):
        raise RuntimeError("CUDA Error: no CUDA-capable device is detected")

    FAULTS.update(dict.fromkeys([*_KERNELS, *attention.FLASH_ATTN, *moe.TRITON], no_gpu))
