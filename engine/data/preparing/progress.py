"""Shows how far `prepare` is: a bar on a terminal, and elsewhere a line now and then."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from pretrain_engine.data.preparing.parts import OnProgress

_LINE_SECONDS = 30


@contextmanager
def shown_progress() -> Iterator[Callable[[int], OnProgress]]:
    console = Console()
    columns = (BarColumn(), TaskProgressColumn(), TextColumn("{task.description}"), TimeRemainingColumn())
    with Progress(*columns, console=console, transient=True, disable=not console.is_interactive) as progress:

        def on_start(size: int) -> OnProgress:
            task = progress.add_task("", total=size or None)
            started = time.monotonic()
            done = tokens = lines = 0

            def on_progress(read: int, more: int) -> None:
                nonlocal done, tokens, lines
                done = done + read
                tokens = tokens + more
                seconds = time.monotonic() - started
                status = f"{tokens:,} tokens, {tokens / max(seconds, 1e-3):,.0f} a second"
                progress.update(task, completed=done, description=status)
                if not console.is_interactive and seconds > (lines + 1) * _LINE_SECONDS:
                    lines = int(seconds // _LINE_SECONDS)
                    print(f"{done / size:.0%}: {status}" if size else status, flush=True)

            return on_progress

        yield on_start
