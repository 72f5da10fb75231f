"""Lays out a run's timeline, and turns its lengths in other units into the steps that Megatron is told."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from pretrain_engine.config import batch_sizes
from pretrain_engine.config.batch_sizes import BatchSize
from pretrain_engine.config.errors import ConfigError
from pretrain_engine.config.stages import STAGE_KEYWORDS, StageRequest
from pretrain_engine.config.timeline import Mark, Past, Stage, Timeline, steps_of

STEPS_OF_SAMPLES = {
    "lr_warmup_samples": "lr_warmup_iters",
    "lr_decay_samples": "lr_decay_iters",
    "lr_wsd_decay_samples": "lr_wsd_decay_iters",
}


def sizes_of(given: Mapping[str, Any]) -> list[BatchSize]:
    """Empty if they are missing, or have a mistake."""
    if batch_sizes.NAME in given:
        with suppress(ConfigError):  # a check reports it
            return batch_sizes.read_schedule(given[batch_sizes.NAME])
    elif "global_batch_size" in given:
        return [BatchSize(0, given["global_batch_size"])]
    return []


def laid_out(
    requests: Sequence[StageRequest], run: Mapping[str, Any], seq_lengths: Sequence[int | None], past: Past
) -> list[Stage] | None:
    """None while something that it depends on is not known."""
    stages = []
    start = Mark()
    for number, (request, seq_length) in enumerate(zip(requests, seq_lengths, strict=True)):
        given = request.over(run)
        sizes = sizes_of(given)
        if not (request.length and sizes and seq_length):
            return None
        segments, end = steps_of(number, start, request.length, sizes, seq_length, past)
        keywords = {name: value for name, value in given.items() if name in STAGE_KEYWORDS}
        keywords |= request.own
        stages.append(Stage(number, request.name, request.length, request.own, keywords, start, end, segments))
        start = end
    return stages


def schedule_span(timeline: Timeline, number: int, request: StageRequest, *, restarts: bool) -> tuple[Mark, Mark]:
    """Where the schedule of that stage's rate starts, and where it ends unless keywords say so."""
    start = Mark()
    end = timeline.end
    if request.has_own_schedule:
        start = timeline.stages[number].start
        end = timeline.stages[number].end
    began = timeline.past.began
    if restarts and start.iteration < began.iteration < end.iteration:
        start = began
    return start, end


def schedule_in_steps(
    given: Mapping[str, Any], timeline: Timeline, span: tuple[Mark, Mark], *, is_the_stages: bool
) -> dict[str, int]:
    """The schedule's keywords that follow from others. They count from the span's start."""
    start, end = span

    def steps_to(samples: int) -> int:
        return timeline.iteration_reaching(start.samples + samples) - start.iteration

    found = {}
    if (is_the_stages or start.iteration) and not given.get("lr_decay_iters"):
        found["lr_decay_iters"] = end.iteration - start.iteration
    if is_the_stages and not given.keys() & {"lr_warmup_iters", "lr_warmup_fraction"}:
        found["lr_warmup_iters"] = 0
    for in_samples, in_steps in STEPS_OF_SAMPLES.items():
        if given.get(in_samples) and not given.get(in_steps):
            found[in_steps] = steps_to(given[in_samples])
    return found
