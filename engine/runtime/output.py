"""Keeps Megatron's chatter off the terminal. It goes to a file, where it is there when needed."""

import ctypes
import io
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from logging.handlers import MemoryHandler
from pathlib import Path

from pretrain_engine.runtime.log_file import LogFile

_megatron = logging.getLogger("megatron")


def hide_optional_package_warnings() -> None:
    about = "not installed|not available|falling back|falls back|is deprecated|is experimental|your version is 0.0.0"
    warnings.filterwarnings("ignore", f"(?s).*({about})", module=r"megatron\.")
    for client in map(logging.getLogger, ("httpx", "httpx2", "lm_eval")):  # Megatron's import has them print each step
        client.setLevel(client.level or logging.WARNING)
    logging.getLogger("torch.utils.cpp_extension").addFilter(
        lambda record: "No CUDA runtime is found" not in str(record.msg)
    )


@contextmanager
def stdout_kept_clear() -> Iterator[None]:
    """Inside, what anything prints goes to standard error, also what a library's C code does."""
    sys.stdout.flush()
    original = sys.stdout
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        original.flush()
        ctypes.CDLL(None).fflush(None)
        os.dup2(kept, 1)
        os.close(kept)


class _IntoLog(io.TextIOBase):
    def write(self, text: str) -> int:
        if text.strip():
            _megatron.warning(text.rstrip())
        return len(text)


class MegatronOutput:
    """Holds what Megatron says until the run's folder exists, then writes it there."""

    def __init__(self) -> None:
        self._terminal = sys.stdout
        self._held = MemoryHandler(capacity=1)  # keeps its records while it has no target
        self._file: LogFile | None = None
        self._errors = logging.StreamHandler()
        self._errors.setLevel(logging.ERROR)

    def __enter__(self) -> "MegatronOutput":
        self._propagated = _megatron.propagate
        _megatron.propagate = False
        _megatron.addHandler(self._held)
        _megatron.addHandler(self._errors)
        return self

    def __exit__(self, *_: object) -> None:
        _megatron.propagate = self._propagated
        _megatron.removeHandler(self._held)
        _megatron.removeHandler(self._errors)
        self._held.close()
        if self._file:
            self._file.close()

    def write_to(self, path: Path | None) -> None:
        if path:
            self._file = LogFile(path)
            self._file.flush()  # so that it exists
        self._held.setTarget(logging.StreamHandler(self._file) if self._file else logging.NullHandler())

    @contextmanager
    def captured(self) -> Iterator[None]:
        """Around a call into Megatron, which prints as well as logs."""
        self._terminal = sys.stdout
        with redirect_stdout(_IntoLog()), warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"megatron\.|torch\.distributed\.")
            warnings.filterwarnings("ignore", "SequentialMLP is deprecated")  # Megatron's only one without TE
            yield

    @contextmanager
    def released(self) -> Iterator[None]:
        """Around a user's function that Megatron calls, whose prints belong on the terminal."""
        with redirect_stdout(self._terminal):
            yield
