"""This machine's memory in bytes, within a container's or a batch job's limit too."""

import os
from contextlib import suppress
from pathlib import Path


def total_memory(*, with_swap: bool = False) -> int:
    return _limited(_reported("MemTotal")) + (_reported("SwapTotal") if with_swap else 0)


def free_memory() -> int:
    return _limited(_reported("MemAvailable"))


def _reported(name: str) -> int:
    with suppress(OSError, IndexError):
        return 1024 * int(Path("/proc/meminfo").read_text().partition(f"{name}:")[2].split()[0])
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def _limited(size: int) -> int:
    with suppress(OSError):
        group = Path("/sys/fs/cgroup" + Path("/proc/self/cgroup").read_text().rpartition("::")[2].strip())
        for limit in (folder / "memory.max" for folder in (group, *group.parents)):
            if limit.is_file() and (text := limit.read_text().strip()).isdigit():
                size = min(size, int(text))
    return size
