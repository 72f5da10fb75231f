"""The rate and the weight decay of each step. Megatron's scheduler has the formulas, and this is its clock."""

import copy
from typing import Any, NamedTuple

from pretrain_engine.config.keywords import Settings
from pretrain_engine.config.lengths import STEPS_OF_SAMPLES


class Updates(NamedTuple):
    """The steps that have changed the weights. One that is skipped does not move the schedule."""

    steps: int = 0
    samples: int = 0


class Schedule:
    """Megatron counts samples for both. Here the rate follows the steps, unless a keyword gives a span in samples."""

    def __init__(self, scheduler: Any, s: Settings, origin: Updates) -> None:
        """`origin` are the updates before the rate's schedule began. The weight decay always spans the run."""
        self.origin = origin
        self._scheduler = scheduler
        self._batch_size = s.global_batch_size  # by which Megatron has multiplied the spans in steps
        self._rates = copy.copy(scheduler)
        self._counts_samples = any(map(s.value, STEPS_OF_SAMPLES))
        if self._counts_samples:
            self._take_spans_in_samples(s)
        scheduler.get_lr = self._rate_of

    def _take_spans_in_samples(self, s: Settings) -> None:
        start = s.schedule_start
        rates = self._rates

        def samples_in(steps: int) -> int:
            return s.timeline.mark_at(start.iteration + steps).samples - start.samples

        decay = s.lr_decay_samples or samples_in(s.lr_decay_iters)
        rates.lr_decay_steps = decay
        if "lr_warmup_fraction" in s.flags:
            rates.lr_warmup_steps = s.flags["lr_warmup_fraction"] * decay
        else:
            rates.lr_warmup_steps = s.lr_warmup_samples or samples_in(s.lr_warmup_iters or 0)
        if rates.wsd_decay_steps:
            steady_steps = s.lr_decay_iters - rates.wsd_decay_steps // self._batch_size
            rates.wsd_decay_steps = s.lr_wsd_decay_samples or decay - samples_in(steady_steps)

    def _rate_of(self, group: dict[str, Any]) -> float:
        """Megatron's groups still have `lr_mult`, and its schedule no longer reads it."""
        return float(self._rates.get_lr(group) * group.get("lr_mult", 1.0))

    def _clock_at(self, updates: Updates) -> int:
        if self._counts_samples:
            return updates.samples - self.origin.samples
        return (updates.steps - self.origin.steps) * self._batch_size

    def set_after(self, updates: Updates) -> None:
        """Gives the optimizer the values for the next step."""
        self._rates.num_steps = self._clock_at(updates)
        self._scheduler.num_steps = updates.steps * self._batch_size
        self._scheduler.step(0)

    def rate_after(self, updates: Updates) -> float:
        rates = copy.copy(self._rates)
        rates.num_steps = self._clock_at(updates)
        return float(rates.get_lr({}))

    @property
    def is_warming_up(self) -> bool:
        return bool(self._rates.num_steps < self._rates.lr_warmup_steps)
