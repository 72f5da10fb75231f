"""The device that this process trains on, and the defaults that follow from it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

import torch

from pretrain_engine.config.checks import kernels_carry_out_the_flags
from pretrain_engine.config.errors import ConfigError
from pretrain_engine.config.keywords import Settings


@dataclass(frozen=True)
class Device:
    name: str
    capability: tuple[int, int] | None = None  # None on CPU

    @property
    def is_gpu(self) -> bool:
        return self.capability is not None

    def reaches(self, capability: tuple[int, int]) -> bool:
        return self.capability is not None and self.capability >= capability


def installed(package: str) -> bool:
    return find_spec(package) is not None


@contextmanager
def claimed_device() -> Iterator[Device]:
    """Selects this rank's GPU, or its share of the CPU's cores, unless the user has set them."""
    # Megatron needs this for tp and cp before Blackwell, and CUDA reads it once, when it starts.
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")
    threads = torch.get_num_threads()
    if not _user_set_threads():
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        if (ranks_here := int(os.environ.get("LOCAL_WORLD_SIZE", "1"))) > 1:
            torch.set_num_threads(max(1, cores // ranks_here))
    try:
        yield _claim_gpu() if torch.cuda.is_available() else Device("CPU")
    finally:
        torch.set_num_threads(threads)


def _user_set_threads() -> bool:
    value = os.environ.get("OMP_NUM_THREADS")
    if value != "1" or "TORCHELASTIC_RUN_ID" not in os.environ:
        return value is not None
    # torchrun sets 1 where the user set nothing. Its own start-up environment tells which it was.
    try:
        return b"\0OMP_NUM_THREADS=" in b"\0" + Path(f"/proc/{os.getppid()}/environ").read_bytes()
    except OSError:
        return True


def _claim_gpu() -> Device:
    count = torch.cuda.device_count()
    if (ranks_here := int(os.environ.get("LOCAL_WORLD_SIZE", "1"))) > count:
        raise ConfigError(
            f"This node runs {ranks_here} processes on {count} GPUs. Use --nproc_per_node {count}, "
            "or rehearse on the CPU with CUDA_VISIBLE_DEVICES= set to nothing."
        )
    torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", os.environ.get("RANK", "0"))) % count)
    return Device(torch.cuda.get_device_name(), torch.cuda.get_device_capability())


def with_device_defaults(settings: Settings, device: Device) -> Settings:
    has_te = device.is_gpu and installed("transformer_engine")
    return replace(
        settings,
        bf16=device.reaches((8, 0)) if settings.bf16 is None else settings.bf16,
        distributed_backend=settings.distributed_backend or ("nccl" if device.is_gpu else "gloo"),
        transformer_impl=settings.transformer_impl or ("transformer_engine" if has_te else "local"),
        num_workers=(2 if device.is_gpu else 0) if settings.num_workers is None else settings.num_workers,
    )


def device_problems(settings: Settings, device: Device) -> Iterator[str]:
    """What the settings ask for that this device, or what is installed, cannot do."""
    yield from kernels_carry_out_the_flags(settings)
    if settings.distributed_backend == "nccl" and not device.is_gpu:
        yield "distributed_backend='nccl' needs a GPU, and there is none. Remove it: CPU runs use gloo."
    if settings.transformer_impl == "transformer_engine":
        if not device.is_gpu:
            yield "transformer_impl='transformer_engine' needs a GPU, and there is none. Remove it, or use 'local'."
        elif not installed("transformer_engine"):
            yield "transformer_impl='transformer_engine' is not installed. Install the `te` extra, or use 'local'."
    if device.is_gpu and settings.bf16 and not device.reaches((8, 0)):
        yield f"bf16=True needs an Ampere GPU or newer, and this is a {device.name}. Use fp16=True."
    if device.is_gpu and settings.te_fp8 and not device.reaches((8, 9)):
        yield f"te_fp8=True needs an Ada or Hopper GPU or newer, and this is a {device.name}. Remove te_fp8."
    if not settings.no_gradient_accumulation_fusion and not (
        device.is_gpu and installed("fused_weight_gradient_mlp_cuda")
    ):
        yield "no_gradient_accumulation_fusion=False needs Apex's CUDA extension on a GPU. Remove it."
