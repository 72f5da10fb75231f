"""`manual_gc`: all ranks collect garbage at the same steps, so that none waits while another does."""

import gc
from collections.abc import Mapping
from typing import Any

from pretrain_engine.callbacks.base import Callback, Run


class ManualCollection(Callback):
    reads_weights = False
    reads_gradients = False

    def __init__(self, interval: int, *, after_validation: bool) -> None:
        self._interval = interval
        self._after_validation = after_validation
        self._was_automatic = gc.isenabled()

    def on_train_start(self, run: Run) -> None:
        gc.disable()
        gc.collect()

    def on_step_end(self, run: Run, record: Mapping[str, Any]) -> None:
        if self._interval and run.iteration % self._interval == 0:
            gc.collect()

    def on_validation_end(self, run: Run, record: Mapping[str, Any]) -> None:
        if self._after_validation:
            gc.collect()

    def close(self) -> None:
        if self._was_automatic:
            gc.enable()
