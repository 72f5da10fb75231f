"""`profile`: a trace of some steps, for Perfetto or chrome://tracing."""

import warnings
from collections.abc import Mapping
from typing import Any

from torch.profiler import profile

from pretrain_engine.callbacks.base import Callback, Run
from pretrain_engine.runtime.ownership import free_name


class Profiler(Callback):
    """Traces the steps after `start`, up to and with `end`."""

    reads_weights = False
    reads_gradients = False

    def __init__(self, start: int, end: int) -> None:
        self._start = start
        self._end = end
        self._tracing: tuple[profile, int] | None = None  # and its first step

    def on_train_start(self, run: Run) -> None:
        if self._start <= run.iteration < min(self._end, run.keywords["train_iters"]) and not self._tracing:
            self._tracing = profile(record_shapes=True, acc_events=True), run.iteration + 1
            self._tracing[0].start()

    def on_step_end(self, run: Run, record: Mapping[str, Any]) -> None:
        if run.iteration >= self._end:
            self.on_train_end(run)
        self.on_train_start(run)

    def on_train_end(self, run: Run) -> None:
        tracing = self._tracing
        self.close()
        if tracing and run.iteration >= tracing[1]:
            name = f"trace_steps{tracing[1]}-{run.iteration}_rank{run.rank}.json"
            try:
                run.log_dir.mkdir(parents=True, exist_ok=True)  # on another node it may not be there
                tracing[0].export_chrome_trace(str(free_name(run.log_dir / name)))
            except (OSError, RuntimeError) as error:
                warnings.warn(f"{name} could not be written in {run.log_dir} ({error}).", stacklevel=1)

    def close(self) -> None:
        if self._tracing:
            self._tracing[0].stop()
        self._tracing = None
