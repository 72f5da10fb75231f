"""The devices that a plan knows."""

import re
from dataclasses import dataclass, replace

from pretrain_engine.config.errors import ConfigError, Problem, one_of
from pretrain_engine.config.sizing import peak_tflops
from pretrain_engine.runtime.machine import total_memory

GIB = 2**30
DEVICES_A_NODE = 8
_RESERVE = 0.1  # for CUDA's context, NCCL's buffers and the allocator's gaps


@dataclass(frozen=True)
class Card:
    name: str
    memory: int  # bytes, as the driver reports them
    tflops: float | None = None  # dense BF16
    link: float = 450e9  # bytes a second each way, within a node
    network: float = 50e9  # the same between nodes, for each device
    is_gpu: bool = True

    @property
    def usable(self) -> int:
        return int(self.memory * (1 - _RESERVE))


def _known(name: str, gib: float, link: float, network: float) -> Card:
    return Card(name, int(gib * GIB), peak_tflops(f"{name} "), link, network)


CARDS = {
    "a100": _known("A100", 79.2, 300e9, 25e9),
    "a100-40": _known("A100-40GB", 39.4, 300e9, 25e9),
    "h100": _known("H100", 79.2, 450e9, 50e9),
    "h200": _known("H200", 139.8, 450e9, 50e9),
    "b200": _known("B200", 178.3, 900e9, 50e9),
    "b300": _known("B300", 267.7, 900e9, 100e9),
}


def card_of(device: str | float, processes: int = 1) -> Card:
    """A name, or any GPU's memory in GiB. With `cpu`, the processes share this machine's memory."""
    name = str(device).strip().lower()
    if name == "cpu":
        return Card("CPU", total_memory() // processes, is_gpu=False)
    size = re.fullmatch(r"([0-9]+\.?[0-9]*) ?(gi?b?)?", name)
    if size and float(size[1]):
        return Card(f"GPU of {float(size[1]):g} GiB", int(float(size[1]) * GIB))
    name = re.sub(r"[-_ ]?80(gb?)?$|gb?$", "", name)
    if name not in CARDS:
        raise ConfigError(
            Problem(f"The device {device!r} is not known.", f"Use {one_of([*CARDS, 'cpu', 'its memory in GiB'])}.")
        )
    return CARDS[name]


def present_card(name: str, memory: int, *, is_gpu: bool) -> Card:
    """A device that a run has."""
    alike = next((card for card in CARDS.values() if card.name in name), Card(name, memory))
    return replace(alike, name=name, memory=memory, is_gpu=is_gpu)
