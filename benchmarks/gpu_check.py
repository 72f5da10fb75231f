"""Checks the engine on one GPU, times it against its peers, and prints a table: `make gpu-check`.

The checks share a process, since starting one costs more than most of them. After a failure the
rest get a new one, because a CUDA error spoils every later call.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from contextlib import redirect_stdout
from pathlib import Path

import pretrain_engine  # noqa: F401  (first, to keep Megatron's import quiet)

# isort: split
import torch

from benchmarks.device_checks import CHECKS
from benchmarks.kernel_checks import Skipped

CHECKS_SECONDS = 300
ALL_SECONDS = 460

type Row = tuple[str, str, str]  # the check; passed, skipped or FAILED; the figures or the reason


def outcome_of(name: str) -> Row:
    try:
        with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere):
            gap, limit = CHECKS[name]()
    except Skipped as reason:
        return name, "skipped", str(reason)
    except Exception as error:
        traceback.print_exc()
        return name, "FAILED", f"{type(error).__name__}: {error}".partition("\n")[0][:100]
    return name, "passed" if gap <= limit else "FAILED", f"gap {gap:.1e}, limit {limit:.0e}"


def _run_module(arguments: list[str], deadline: float, **variables: str) -> str | None:
    """Says how the process ended, unless it ended well. At the deadline its children end with it."""
    child = subprocess.Popen([sys.executable, "-m", *arguments], env=os.environ | variables, process_group=0)
    try:
        status = child.wait(deadline - time.monotonic())
    except subprocess.TimeoutExpired:
        return "the time ran out"
    finally:
        if child.poll() is None:
            os.killpg(child.pid, signal.SIGKILL)
            child.wait()
    return f"the process ended with status {status}" if status else None


def run_checks(names: list[str], deadline: float) -> list[Row]:
    rows: list[Row] = []
    while waiting := names[len(rows) :]:
        with tempfile.NamedTemporaryFile("r") as results:
            arguments = ["benchmarks.gpu_check", "--child", results.name, *waiting]
            mishap = _run_module(arguments, deadline, NVIDIA_TF32_OVERRIDE="0")  # FP32 is a reference here
            rows += [tuple(json.loads(line)) for line in results]
        if mishap and len(rows) < len(names):
            rows.append((names[len(rows)], "FAILED", mishap))
    return rows


def _serve(names: list[str], results: Path) -> None:
    with results.open("w", buffering=1) as lines:
        for name in names:
            print(name, file=sys.stderr)
            row = outcome_of(name)
            lines.write(json.dumps(row) + "\n")
            if row[1] == "FAILED":
                return


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="run only the checks whose names hold one of these")
    parser.add_argument("--child", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        _serve(args.words, args.child)
        return 0
    if not torch.cuda.is_available():
        print("gpu-check needs a CUDA GPU, and torch sees none. `make test` checks the CPU.", file=sys.stderr)
        return 1
    names = [name for name in CHECKS if not args.words or any(word in name for word in args.words)]
    if not names:
        parser.error(f"no check's name holds any of {args.words}")

    started = time.monotonic()
    rows = run_checks(names, started + CHECKS_SECONDS)
    if not args.words:
        options = ["--shape", "medium", "--only", "engine", "stock Megatron", "transformers", "transformers compiled"]
        mishap = _run_module(["benchmarks.step_time", *options], started + ALL_SECONDS)
        rows.append(("benchmark", "FAILED" if mishap else "passed", mishap or "see the table above"))
    print(f"\n{torch.cuda.get_device_name()}, torch {torch.__version__}, {time.monotonic() - started:.0f} s")
    for name, verdict, detail in rows:
        print(f"{name:<54}{verdict:<9}{detail}")
    return int(any(verdict == "FAILED" for _, verdict, _ in rows))


if __name__ == "__main__":
    sys.exit(main())
