"""Keeps another program's server, and ends it with all its processes when whoever started it is gone."""

import os
import random
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import IO

_GRACE_SECONDS = 10
_POLL_SECONDS = 0.1
_LAST_LINES_SECONDS = 2
# Below those that the system hands out, which any connection could take while a server loads its model.
_QUIET_PORTS = range(10240, 20000)


def free_port(host: str, port: int = 0) -> int:
    """That port, or for 0 any. Raises OSError if it cannot be listened on."""
    if not port:
        for candidate in random.SystemRandom().sample(_QUIET_PORTS, 50):
            with suppress(OSError):
                return free_port(host, candidate)
    family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    with socket.create_server(address[:2], family=family) as listener:
        return int(listener.getsockname()[1])


def supervise(
    command: Sequence[str],
    parent: int | None,
    variables: Mapping[str, str],
    may_start: Callable[[], bool] = lambda: True,
    keys: Sequence[str] = (),
) -> str | None:
    """Says how the server ended, unless SIGTERM or the end of any `parent` ended it. It needs a process of its own.

    `keys` are taken out of the server's output: SGLang 0.5 logs its own as it starts.
    """
    signals: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda number, _frame: signals.append(number))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])  # its caller may have held that back until now

    def came(event: Callable[[], bool]) -> bool:
        while not signals and parent in (None, os.getppid()):
            if event():
                return True
            time.sleep(_POLL_SECONDS)
        return False

    if not came(may_start):
        return None
    try:
        server = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE if keys else None,
            stderr=subprocess.STDOUT if keys else None,
            env={**os.environ, **variables},
            process_group=0,
        )
    except OSError as error:
        return f"{command[0]} cannot be started ({error.strerror})"
    copying = threading.Thread(target=_copy_without, args=(keys, server.stdout), daemon=True)
    copying.start()

    def has_ended() -> bool:
        """Without collecting it, so that its group's id stays its own."""
        return os.waitid(os.P_PID, server.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None

    by_itself = came(has_ended)
    deadline = time.monotonic() + _GRACE_SECONDS
    with suppress(ProcessLookupError):
        os.kill(server.pid, signal.SIGTERM)
        while not has_ended() and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        os.killpg(server.pid, signal.SIGKILL)
    status = server.wait()
    copying.join(_LAST_LINES_SECONDS)  # a process that has left its group may hold the pipe for ever
    return f"it ended with status {status}" if by_itself else None


def _copy_without(keys: Sequence[str], output: IO[bytes] | None) -> None:
    for line in output or ():
        for key in keys:
            line = line.replace(key.encode(), b"***")
        with suppress(OSError):  # a full disk must not block the server
            os.write(sys.stderr.fileno(), line)
