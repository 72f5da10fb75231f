"""Facts about this machine: its processor, its memory, and the user's cache folder."""

import os
import platform
from contextlib import suppress
from pathlib import Path


def cache_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "pretrain-engine").expanduser()


def processor() -> str:
    with suppress(OSError):
        lines = Path("/proc/cpuinfo").read_text().partition("\n\n")[0].splitlines()
        kinds = ("model", "cpu family", "flags", "CPU part", "Features")
        return " ".join(line for line in lines if line.startswith(kinds))
    return platform.machine()


def total_memory(*, with_swap: bool = False) -> int:
    """In bytes, within a container's or a batch job's limit too."""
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
            text = limit.read_text().strip() if limit.is_file() else ""
            if text.isdigit():  # a group without a limit has "max"
                size = min(size, int(text))
    return size
