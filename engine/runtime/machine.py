"""What results are kept for: this machine's processor, in the user's cache."""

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
