"""Environment variables that make a GPU faster. One that the user has set is left alone. Imports no torch."""

import ctypes
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

CONNECTIONS = "CUDA_DEVICE_MAX_CONNECTIONS"
_ALLOCATOR = "PYTORCH_CUDA_ALLOC_CONF"
_OTHER_SPELLINGS = {_ALLOCATOR: "PYTORCH_ALLOC_CONF"}

_set_at_import: dict[str, str] = {}


def set_before_cuda_starts() -> None:
    """CUDA reads this once, and importing Megatron starts CUDA. One connection is what tp and cp need."""
    if CONNECTIONS not in os.environ:
        set_for_this_process(CONNECTIONS, "1")


def set_for_this_process(name: str, value: str) -> None:
    os.environ[name] = _set_at_import[name] = value


def users_environment() -> dict[str, str]:
    """For the ranks of a job that this process starts, which would take our default for the user's choice."""
    return {name: value for name, value in os.environ.items() if _set_at_import.get(name) != value}


def _cuda_has_started() -> bool:
    try:
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
    except OSError:
        return False
    not_initialized = 3
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != not_initialized)


def connections_for(keywords: Mapping[str, Any]) -> str:
    """tp and cp hide their exchanges only if kernels start in their order. Other overlaps want several queues."""
    has_ordered_exchanges = keywords.get("tp", 1) > 1 or keywords.get("cp", 1) > 1
    if has_ordered_exchanges and not keywords.get("overlap_moe_expert_parallel_comm"):
        return "1"
    return "32"


@contextmanager
def speed_variables(keywords: Mapping[str, Any]) -> Iterator[None]:
    """Around a run, from before its first use of CUDA."""
    wanted = {_ALLOCATOR: "expandable_segments:True", "TORCH_NCCL_HIGH_PRIORITY": "1"}
    if keywords.get("cuda_graph_impl", "none") != "none":
        wanted["NCCL_GRAPH_REGISTER"] = "0"  # NCCL cannot register expandable segments
    connections = connections_for(keywords)
    if connections == "1" or not _cuda_has_started():
        wanted[CONNECTIONS] = connections
    users = users_environment()
    unset = [name for name in wanted if name not in users and _OTHER_SPELLINGS.get(name) not in users]
    torch = sys.modules.get("torch")
    if _ALLOCATOR in unset and torch and torch.cuda.is_initialized():  # as TE's import leaves it
        torch._C._accelerator_setAllocatorSettings(wanted[_ALLOCATOR])  # it has read the environment already
    with variables({name: wanted[name] for name in unset}):
        yield


def is_users(name: str) -> bool:
    return name in users_environment()


@contextmanager
def variables(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
