"""Spreads parts over cores: with threads in the tokenizer, and with processes where there are several parts."""

import multiprocessing
import os
import signal
import threading
from concurrent.futures import FIRST_EXCEPTION, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from typing import Any

from pretrain_engine.config.errors import ConfigError, Problem
from pretrain_engine.data.preparing.parts import OnProgress, Part, PartMaker, Recipe

_WORTH_PROCESSES = 2**25  # bytes of input; starting them takes about a second
_maker: PartMaker  # of a worker process


def available_cores() -> int:
    return len(os.sched_getaffinity(0))


def make_parts(parts: list[Part], recipe: Recipe, workers: int, on_progress: OnProgress, *, may_spawn: bool) -> None:
    sizes = [part.size or _WORTH_PROCESSES for part in parts]
    # No more processes than stay busy while the largest part is made.
    processes = 1
    if may_spawn and sum(sizes) >= _WORTH_PROCESSES:
        processes = min(workers, round(sum(sizes) / max(sizes)))
    if processes == 1:
        maker = PartMaker(recipe, workers, on_progress)
        for part in parts:
            maker.make(part)
        return

    context = multiprocessing.get_context("spawn")
    totals = context.Array("q", 2)
    cancelled = context.Event()
    seen = [0, 0]
    with ProcessPoolExecutor(processes, context, _start, (recipe, workers // processes, totals, cancelled)) as pool:
        try:
            waiting = {pool.submit(_make, part) for part in parts}
            while waiting:
                done, waiting = wait(waiting, 0.2, FIRST_EXCEPTION)
                for outcome in done:
                    outcome.result()
                now = totals[:]
                on_progress(now[0] - seen[0], now[1] - seen[1])
                seen = now
        except BrokenProcessPool:
            raise ConfigError(
                Problem("A worker was killed, perhaps for its memory.", "Run again with fewer --workers.")
            ) from None
        finally:
            cancelled.set()
            pool.shutdown(cancel_futures=True)


def _start(recipe: Recipe, threads: int, totals: Any, cancelled: Any) -> None:
    global _maker

    def on_progress(read: int, tokens: int) -> None:
        if cancelled.is_set():
            raise InterruptedError
        with totals.get_lock():
            totals[0] = totals[0] + read
            totals[1] = totals[1] + tokens

    def end_with_the_parent() -> None:
        parent = multiprocessing.parent_process()
        if parent:
            parent.join()
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers it
    threading.Thread(target=end_with_the_parent, daemon=True).start()
    os.environ["RAYON_NUM_THREADS"] = str(threads)
    _maker = PartMaker(recipe, threads, on_progress)


def _make(part: Part) -> None:
    _maker.make(part)
