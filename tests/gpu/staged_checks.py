"""A worker for gpu-check whose checks end in every way that a check can."""

import os
import subprocess
import sys
import time
import types
from pathlib import Path

from benchmarks import check_worker
from benchmarks.check_results import Finding


class Skipped(Exception):
    pass


def skips():
    raise Skipped("needs another machine")


def hangs():
    """With a child, as a check with ranks has. It leaves both ids in the file that HANGING names."""
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(120)"])
    Path(os.environ["HANGING"]).write_text(f"{os.getpid()} {child.pid}")
    time.sleep(120)


CHECKS = {
    "passes": lambda: Finding("all is well", {"process": os.getpid()}),
    "passes too": lambda: Finding("all is well", {"process": os.getpid()}),
    "is too far": lambda: (2.0, 1.0),
    "is not a number": lambda: (float("nan"), 1.0),
    "raises": lambda: 1 / 0,
    "crashes": lambda: os._exit(7),
    "skips": skips,
    "hangs": hangs,
    "passes last": lambda: Finding("all is well", {"process": os.getpid()}),
}


def gpu_check(parts, arguments):
    """The real command, on those parts of these checks. It spares each process the import of torch."""
    from benchmarks import gpu_check

    check_worker.COMMAND = [sys.executable, "-m", "tests.gpu.staged_checks"]
    gpu_check._machine = lambda: {"gpus": [], "versions": {"torch": "none"}}
    sys.modules["benchmarks.check_parts"] = types.SimpleNamespace(PARTS=parts)
    return gpu_check.main(arguments)


if __name__ == "__main__":
    sys.modules["benchmarks.kernel_checks"] = types.SimpleNamespace(Skipped=Skipped)
    check_worker.serve(CHECKS)
