"""Starts the processes of a run on this machine, through torchrun."""

import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from pretrain_engine.config.errors import ConfigError

MISTAKE_FILE = "PRETRAIN_ENGINE_MISTAKE_FILE"  # names the file where a rank leaves a user's mistake


def train_on_processes(processes: int, assignments: Sequence[str], environment: Mapping[str, str] | None = None) -> int:
    """Runs `pretrain-engine train` on that many processes, and returns the exit status.

    Raises the ConfigError of its ranks.
    """
    if "TORCHELASTIC_RUN_ID" in os.environ:
        raise ConfigError("--nproc starts torchrun, and this command already runs under it. Remove one of them.")
    command = [
        *(sys.executable, "-m", __name__, "--nproc_per_node", str(processes)),
        *("--rdzv_backend", "c10d", "--rdzv_endpoint", "127.0.0.1:0", "--local_addr", "127.0.0.1"),
        *("-m", "pretrain_engine", "train", *assignments),
    ]
    with tempfile.TemporaryDirectory() as folder:
        mistake = Path(folder, "mistake")
        torchrun = subprocess.Popen(command, env={**os.environ, **(environment or {}), MISTAKE_FILE: str(mistake)})
        # The terminal sends Ctrl-C to torchrun too. A scheduler's SIGTERM reaches only this process.
        handlers = {signal.SIGINT: lambda *_: None, signal.SIGTERM: lambda *_: torchrun.terminate()}
        before = {number: signal.signal(number, handler) for number, handler in handlers.items()}
        try:
            status = torchrun.wait()
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
        if status and mistake.exists():
            raise ConfigError(mistake.read_text(encoding="utf-8"))
    return status


def _torchrun() -> None:
    """torchrun, without its own traceback: the rank that failed has already said why."""
    import logging

    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    logging.disable(logging.ERROR)
    try:
        run.run(run.parse_args(sys.argv[1:]))
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        if not Path(os.environ[MISTAKE_FILE]).exists():
            how = f"by {failure.signal_name()}" if failure.exitcode < 0 else f"with status {failure.exitcode}"
            print(f"The run failed: rank {rank} ended {how}.", file=sys.stderr)
        sys.exit(1)
    except SignalException as error:
        sys.exit(128 + error.sigval)


if __name__ == "__main__":
    _torchrun()
