"""What counts as a spike. docs/spikes.md states the same rule for users. Imports no torch."""

import math
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import median

WINDOW = 128  # steps that are remembered
FEWEST_STEPS = 16  # before which there is no alarm
LEVEL_STEPS = 8  # the last ones, which say where a falling loss stands now
# However smooth the curves are, a spike differs by at least this.
_LEAST_RISE = 0.05  # of the loss
_LEAST_FALL = 0.2
_LEAST_CHANGE = 0.1  # in nats, for a loss near 0
_LEAST_NORM_FACTOR = 4.0  # in two steps running
_LEAST_LONE_NORM_FACTOR = 20.0  # sound text has single batches, such as a table of numbers, at 15 times the usual norm
_DEVIATION_OF_A_MEDIAN_CHANGE = 1.048  # 1 / (0.6745 * sqrt(2)), for normal noise


@dataclass(frozen=True)
class Alarm:
    measure: str  # "loss" or "grad_norm"
    value: float
    expected: float

    def __str__(self) -> str:
        name = "loss" if self.measure == "loss" else "gradient norm"
        return f"the {name} is {self.value:.4g}, where recent steps had {self.expected:.4g}"


class RecentSteps:
    """Those without a spike."""

    def __init__(self, threshold: float, losses: Iterable[float] = (), norms: Iterable[float] = ()) -> None:
        self._threshold = threshold
        self.losses = deque(losses, WINDOW)
        self.norms = deque(norms, WINDOW)

    def add(self, loss: float, grad_norm: float | None) -> None:
        self.losses.append(loss)
        if grad_norm:
            self.norms.append(grad_norm)

    def clear(self) -> None:
        self.losses.clear()
        self.norms.clear()

    def alarm_at(self, loss: float, grad_norm: float | None) -> Alarm | None:
        return self._loss_alarm(loss) or self._norm_alarm(grad_norm)

    def _loss_alarm(self, loss: float) -> Alarm | None:
        if len(self.losses) < LEVEL_STEPS:
            return None
        losses = list(self.losses)
        # The longer median is the lower one while the loss creeps upwards, which the last steps would follow.
        level = min(median(losses[-LEVEL_STEPS:]), median(losses))
        least_share = _LEAST_RISE if loss > level else _LEAST_FALL
        margin = max(self._threshold * _deviation(losses), least_share * abs(level), _LEAST_CHANGE)
        return Alarm("loss", loss, level) if abs(loss - level) > margin else None

    def _norm_alarm(self, grad_norm: float | None) -> Alarm | None:
        if not grad_norm or len(self.norms) < LEVEL_STEPS:
            return None
        logarithms = [math.log(norm) for norm in self.norms]
        level = max(median(logarithms[-LEVEL_STEPS:]), median(logarithms))
        is_alone = logarithms[-1] - level <= math.log(_LEAST_NORM_FACTOR)
        least_factor = _LEAST_LONE_NORM_FACTOR if is_alone else _LEAST_NORM_FACTOR
        margin = max(self._threshold * _deviation(logarithms), math.log(least_factor))
        return Alarm("grad_norm", grad_norm, math.exp(level)) if math.log(grad_norm) - level > margin else None


def _deviation(values: Sequence[float]) -> float:
    """Of the noise. It comes from the changes between neighbours, so that a trend adds little."""
    return _DEVIATION_OF_A_MEDIAN_CHANGE * median(abs(after - before) for before, after in pairwise(values))
