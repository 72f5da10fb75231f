"""Starts the processes of a run on this machine, through torchrun."""

import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from pretrain_engine.config.errors import ConfigError, TrainingError
from pretrain_engine.runtime.signals import STOP_SIGNALS

_FOLDER = "PRETRAIN_ENGINE_LAUNCH_FOLDER"  # names the folder where ranks leave their ids and errors
_ERRORS = (ConfigError, TrainingError)


def train_on_processes(processes: int, assignments: Sequence[str], environment: Mapping[str, str] | None = None) -> int:
    """Runs `pretrain-engine train` on that many processes, and returns the exit status.

    Raises the ConfigError or TrainingError of its ranks.
    """
    if "TORCHELASTIC_RUN_ID" in os.environ:
        raise ConfigError("--nproc starts torchrun, and this command already runs under it. Remove one of them.")
    command = [
        *(sys.executable, "-m", __name__, "--nproc_per_node", str(processes), "--signals_to_handle", "SIGHUP,SIGQUIT"),
        *("--rdzv_backend", "c10d", "--rdzv_endpoint", "127.0.0.1:0", "--local_addr", "127.0.0.1"),
        *("-m", "pretrain_engine", "train", *assignments),
    ]
    with tempfile.TemporaryDirectory() as folder:
        torchrun = subprocess.Popen(command, env={**os.environ, **(environment or {}), _FOLDER: folder})

        def pass_on(number: int, _frame: object) -> None:
            """Past torchrun, which would kill the ranks after 30 seconds, saved or not."""
            if len(ranks := list(Path(folder).glob("*.pid"))) < processes:
                torchrun.send_signal(signal.SIGHUP)
            for rank in ranks:
                with suppress(ProcessLookupError):
                    os.kill(int(rank.stem), number)

        before = {number: signal.signal(number, pass_on) for number in STOP_SIGNALS}
        try:
            status = torchrun.wait()
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
        for kind in _ERRORS:
            if status and (left := Path(folder, kind.__name__)).exists():
                raise kind(left.read_text(encoding="utf-8"))
    return status


def register_rank() -> None:
    if folder := os.environ.get(_FOLDER):
        Path(folder, f"{os.getpid()}.pid").touch()


def hand_over(error: Exception) -> bool:
    """Leaves the error for the command that started this rank to report. False where none did."""
    if folder := os.environ.get(_FOLDER):
        aside = Path(folder, f"{os.getpid()}.partial")
        aside.write_text(str(error), encoding="utf-8")
        aside.replace(aside.with_name(next(kind.__name__ for kind in _ERRORS if isinstance(error, kind))))
    return bool(folder)


def _torchrun() -> None:
    """torchrun, without its own traceback: the rank that failed has already said why."""
    import logging

    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    logging.disable(logging.ERROR)
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: None)  # the ranks would inherit SIG_IGN
    try:
        run.run(run.parse_args(sys.argv[1:]))
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        if not any(Path(os.environ[_FOLDER], kind.__name__).exists() for kind in _ERRORS):
            how = f"by {failure.signal_name()}" if failure.exitcode < 0 else f"with status {failure.exitcode}"
            print(f"The run failed: rank {rank} ended {how}.", file=sys.stderr)
        sys.exit(1)
    except SignalException as error:
        sys.exit(128 + error.sigval)


if __name__ == "__main__":
    _torchrun()
