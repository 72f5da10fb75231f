"""Runs gpu-check's checks in a process apart, which a deadline can end and a crash can take alone.

The checks share that process, since starting one costs more than most of them. After a failure the
rest get a new one, because a CUDA error spoils every later call.
"""

import getpass
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from benchmarks.check_results import Check, Finding, Result, Status

COMMAND = [sys.executable, "-m", "benchmarks.check_worker"]
_POLL_SECONDS = 0.05


def result_of(name: str, check: Check) -> Result:
    from benchmarks.kernel_checks import Skipped

    started = time.monotonic()
    try:
        found = check()
    except Skipped as reason:
        return Result(name, Status.SKIPPED, str(reason))
    except Exception as error:
        traceback.print_exc()
        detail = f"{type(error).__name__}: {error}".partition("\n")[0][:200]
        return Result(name, Status.FAILED, detail, time.monotonic() - started, {"traceback": traceback.format_exc()})
    seconds = time.monotonic() - started
    if isinstance(found, Finding):
        status = Status.FAILED if found.problems else Status.PASSED
        return Result(name, status, "; ".join([*found.problems, found.summary]), seconds, found.figures)
    gap, limit = found
    status = Status.PASSED if gap <= limit else Status.FAILED  # a NaN fails
    return Result(name, status, f"gap {gap:.1e}, limit {limit:.0e}", seconds, {"gap": gap, "limit": limit})


def _end_with_the_parent() -> None:
    """The parent holds this process's input open. Without it, nobody would take these processes off the GPU."""
    os.read(sys.stdin.fileno(), 1)
    os.killpg(os.getpid(), signal.SIGKILL)


def serve(checks: dict[str, Check]) -> None:
    """The worker. Its arguments are the file for the results, and the checks' names."""
    threading.Thread(target=_end_with_the_parent, daemon=True).start()
    with open(sys.argv[1], "w", encoding="utf-8", buffering=1) as lines:
        for name in sys.argv[2:]:
            result = result_of(name, checks[name])
            lines.write(result.to_json() + "\n")
            if result.status == Status.FAILED:
                return


@contextmanager
def _worker(names: list[str]) -> Iterator[tuple[subprocess.Popen[bytes], Path]]:
    """Leaving kills it with its ranks and loaders, and removes their checkpoints."""
    compiled = Path(tempfile.gettempdir(), f"torchinductor_{getpass.getuser()}")  # torch's default, which must last
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        results = Path(scratch, "results.jsonl")
        results.touch()
        variables = {
            "TORCHINDUCTOR_CACHE_DIR": str(compiled),
            **os.environ,
            "TMPDIR": scratch,
            "NVIDIA_TF32_OVERRIDE": "0",  # FP32 is a reference here
        }
        command = [*COMMAND, str(results), *names]
        with subprocess.Popen(
            command, env=variables, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, process_group=0
        ) as process:
            try:
                yield process, results
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)


def _run_until_a_failure(names: list[str], deadline: float, on_result: Callable[[Result], None]) -> int:
    """Returns how many of the checks it has reported, which is at least one."""
    reported = 0
    with _worker(names) as (process, results):
        started = time.monotonic()
        while True:
            exit_status = process.poll()  # before reading, or a last result could be missed
            whole_lines = results.read_text(encoding="utf-8").split("\n")[:-1]
            for line in whole_lines[reported:]:
                result = Result.from_json(line)
                on_result(result)
                reported += 1
                started = time.monotonic()
                if result.status == Status.FAILED or reported == len(names):
                    return reported
            seconds = time.monotonic() - started
            if exit_status is not None:
                detail = f"the process ended with status {exit_status}"
                on_result(Result(names[reported], Status.FAILED, detail, seconds))
                return reported + 1
            if time.monotonic() >= deadline:
                on_result(Result(names[reported], Status.NOT_REACHED, "the deadline cut it off", seconds))
                return reported + 1
            time.sleep(_POLL_SECONDS)


def run_checks(names: list[str], deadline: float, on_result: Callable[[Result], None]) -> None:
    """Reports each check's result as it comes, in order. The deadline is on the monotonic clock."""
    reported = 0
    while reported < len(names) and time.monotonic() < deadline:
        reported += _run_until_a_failure(names[reported:], deadline, on_result)
    for name in names[reported:]:
        on_result(Result(name, Status.NOT_REACHED, "the deadline came before its start"))


if __name__ == "__main__":
    from benchmarks.check_parts import CHECKS

    serve(CHECKS)
