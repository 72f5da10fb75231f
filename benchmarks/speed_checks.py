"""The engine's speed beside its peers'. A check fails if its contender cannot train, and never for being slow.

Each has one turn, in a process of its own, so that a deadline costs only the last ones.
`step_time` interleaves several turns, and holds them against the targets.
"""

from functools import cache, partial

from benchmarks import step_time
from benchmarks.check_results import Check, Finding
from benchmarks.device_checks import require_for
from benchmarks.kernel_checks import Skipped, device
from benchmarks.turns import Turn

SHAPE = "wide" if device() == "cuda" else "tiny"
_UNTIMED_STEPS = 4  # the last of them checks a CUDA graph
_TIMED_STEPS = 8


@cache
def _turn(contender: str) -> Turn | None:
    return step_time.time_alone(contender, SHAPE, _UNTIMED_STEPS, _TIMED_STEPS)


def timed(contender: str) -> Finding:
    keywords = step_time.keywords_of(SHAPE, 1) | step_time.CONTENDERS[contender].keywords
    lacking = step_time.CONTENDERS[contender].lacking()
    if lacking:
        raise Skipped(f"needs {lacking}")
    require_for(keywords)
    turn = _turn(contender)
    if turn is None:
        return Finding("its error is above", {}, ["it could not train"])

    tokens_per_second = keywords["global_batch_size"] * keywords["seq_length"] / turn.step_seconds
    mfu = step_time.mfu(SHAPE, turn.step_seconds)
    figures = {"shape": SHAPE, "tokens_per_second": tokens_per_second, "mfu": mfu, "peak_bytes": turn.peak_bytes}
    summary = f"{step_time.speed_in_words(tokens_per_second, mfu)}, {turn.peak_bytes / 2**30:.1f} GiB"
    engine = _turn("engine")
    if engine and contender != "engine":
        figures["speed_over_engine"] = engine.step_seconds / turn.step_seconds
        summary += f", {figures['speed_over_engine']:.2f}x the engine's speed"
    return Finding(summary, figures)


CHECKS: dict[str, Check] = {f"speed: {contender}": partial(timed, contender) for contender in step_time.CONTENDERS}
