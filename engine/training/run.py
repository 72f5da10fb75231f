"""One training run from start to end: the start-up, what only training adds to it, and the loop."""

import errno
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from pretrain_engine.callbacks import by_name
from pretrain_engine.callbacks.base import Callback
from pretrain_engine.checkpoints.lock import SaveLock
from pretrain_engine.checkpoints.retention import Ledger
from pretrain_engine.checkpoints.writer import not_written
from pretrain_engine.config.errors import Problem, TrainingError
from pretrain_engine.config.idle import idle_keywords
from pretrain_engine.config.keywords import Settings
from pretrain_engine.config.layout_checks import layout_problems
from pretrain_engine.config.sizing import peak_tflops
from pretrain_engine.models.facts import beyond_keywords
from pretrain_engine.optim.base import OPTIMIZERS
from pretrain_engine.optim.trial import try_factory
from pretrain_engine.runtime.failures import failing_together
from pretrain_engine.runtime.provider_calls import Providers, accepts
from pretrain_engine.runtime.run_state import RunState
from pretrain_engine.runtime.signals import Signals
from pretrain_engine.runtime.trainer import Trainer
from pretrain_engine.runtime.watchdog import Heartbeat, Watchdog
from pretrain_engine.training import places, resuming, startup
from pretrain_engine.training.batch_source import BatchSource
from pretrain_engine.training.data_checks import data_problems
from pretrain_engine.training.goodput import Goodput
from pretrain_engine.training.hooks import Hooks, built_in_callbacks, state_problems
from pretrain_engine.training.job import JobSpec
from pretrain_engine.training.loop import Loop
from pretrain_engine.training.memory_guard import MemoryGuard
from pretrain_engine.training.metrics import TrainRecords
from pretrain_engine.training.position import Position, Result
from pretrain_engine.training.preflight import FurtherCheck, PreflightResult, preflight
from pretrain_engine.training.probing import is_repeatable
from pretrain_engine.training.report import Report, ReportedRun, reporting
from pretrain_engine.training.saving import Saver
from pretrain_engine.training.startup import LoadedRun, Process
from pretrain_engine.training.stopping import Stops
from pretrain_engine.training.summary import summary, unfinished_decay


@dataclass(frozen=True)
class _Training:
    job: JobSpec
    callbacks: list[Callback]
    process: Process
    signals: Signals
    state: RunState  # what `status` and `stop` see
    started_at: float  # on the monotonic clock
    stack: ExitStack


def train(job: JobSpec, providers: Providers, started_at: float) -> Result:
    callbacks = by_name.built(job.callbacks)
    request = job.request
    with (
        startup.joined(
            providers, request.value("distributed_backend"), request.value("distributed_timeout_minutes")
        ) as process,
        Signals() as signals,
        SaveLock() as lock,
        RunState(process.ranks.is_first) as state,
        failing_together(process.ranks),
        _full_disk_named(),
        ExitStack() as stack,
    ):
        training = _Training(job, callbacks, process, signals, state, started_at, stack)
        checked = _checked(training, lock)
        _note_the_start(state, checked)
        result = resuming.result_if_finished(checked, job.objective.length_keyword, process.ranks)
        if result is None:
            guard = _memory_guard(checked, process)
            with guard.explaining() if guard else nullcontext():
                result = _started_loop(training, checked).train()
        state.end(result.iteration, result.stopped_by)
        return result


def _checked(training: _Training, lock: SaveLock) -> PreflightResult:
    """The start-up's first two steps, with the save folder locked. The result's settings name both folders."""
    process = training.process
    ranks = process.ranks
    save = places.save_folder(training.job.request.value("save"))
    places.lock_an_existing_folder(save, ranks, lock)
    resolved = startup.resolve(training.job.request, ranks)
    logs = ranks.from_rank(0, places.log_folder(resolved.settings, save))
    further_checks: list[FurtherCheck] = [
        # For a run that resumes, a log folder that fails is only a warning.
        lambda run: places.folder_problems(save, logs if ranks.is_first and not run.resumed else None),
        lambda run: data_problems(run.settings, run.tokenizer),
        lambda run: places.logger_problems(run.settings, ranks),
        lambda run: _forward_step_problems(run.settings, process.providers),
        lambda _run: state_problems(training.callbacks),
        partial(_memory_problems, process=process),
    ]
    checked = preflight(resolved, process.device, ranks, further_checks)
    places.claim(save, ranks, lock, resumes=checked.resumed is not None)

    s = checked.settings
    warnings = (*s.warnings, *idle_keywords(s, ranks.world_size, is_gpu=process.device.is_gpu), *lock.warnings)
    settings = replace(s, save=str(save) if save else None, tensorboard_dir=str(logs), warnings=warnings)
    return replace(checked, settings=settings)


def _forward_step_problems(s: Settings, providers: Providers) -> Iterator[Problem]:
    if s.flags.get("overlap_moe_expert_parallel_comm") and not accepts(providers.forward_step, "return_schedule_plan"):
        yield Problem(
            "overlap_moe_expert_parallel_comm=True needs a forward_step that takes return_schedule_plan, and then "
            "returns model.build_schedule_plan(...) in place of the output.",
            "Add that, or remove the flag.",
            keywords=["overlap_moe_expert_parallel_comm", "forward_step"],
        )


def _memory_guard(checked: PreflightResult, process: Process) -> MemoryGuard | None:
    """None with those of Megatron's tokenizers whose size only it knows."""
    vocab_size = checked.tokenizer_size or checked.settings.flags.get("vocab_size")
    if not vocab_size:
        return None
    return MemoryGuard(checked.settings, vocab_size, process.device, process.ranks.world_size)


def _memory_problems(checked: PreflightResult, process: Process) -> Iterator[Problem]:
    guard = _memory_guard(checked, process)
    if guard and not any(layout_problems(checked.settings, process.ranks.world_size)):
        yield from guard.problems()


def _note_the_start(state: RunState, checked: PreflightResult) -> None:
    s = checked.settings
    if not s.save:
        return
    save = Path(s.save).absolute()
    logs = Path(str(s.tensorboard_dir)).absolute()
    first = checked.continued.iteration if checked.continued else 0
    state.begin(save, train_iters=s.train_iters, first_iteration=first, save=str(save), logs=str(logs))


def _started_loop(training: _Training, checked: PreflightResult) -> Loop:
    """The start-up's last three steps. The data comes before the model, so that its mistakes show early."""
    process = training.process
    stack = training.stack
    started = startup.start(checked, process, stack)
    if started.settings.optimizer not in OPTIMIZERS:  # only now, since the user's function may call `get_args`
        with process.ranks.checked_together():
            try_factory(started.settings, started.device.kind)
    at = Position.after(checked.continued)
    Trainer.set_position(at.iteration, at.samples)
    data = training.job.objective.batch_source(process.providers, started)
    stack.callback(data.close)
    heartbeat = Heartbeat()
    run = startup.load(startup.build_for_training(started, heartbeat, stack))
    return _loop(training, run, data, at, heartbeat)


def _loop(training: _Training, run: LoadedRun[Trainer], data: BatchSource, at: Position, heartbeat: Heartbeat) -> Loop:
    stack = training.stack
    started = run.started
    s = started.settings
    ranks = started.ranks
    continued = started.checked.continued
    logs = Path(str(s.tensorboard_dir))

    ledger, report = _opened_report(training, run, data, at)
    data.begin(at, run.model, run.architecture, report)
    stops = Stops(s, ranks, training.signals, training.state, training.started_at)
    hooks = Hooks([*built_in_callbacks(s, ranks, stack), *training.callbacks], s, ranks, run.model, report, stops)
    if continued:
        hooks.load_states(continued.callbacks)
    saver = None
    if s.save:
        may_differ = _may_change_the_model_later(training) or s.own_model or "spec" in s.flags
        with ranks.checked_together():
            saver = Saver(run, data, ledger, report, takes_evidence=_looks_stock(run) and may_differ)
    earlier_seconds = continued.seconds if continued and started.checked.resumed else {}
    goodput_folder = Path(s.save) if s.save and ranks.is_first else None
    goodput = Goodput(goodput_folder, ledger.id, earlier_seconds, training.started_at)
    stack.callback(goodput.note)

    def on_stall(cause: str, quiet_seconds: float) -> None:
        goodput.lose(quiet_seconds)
        training.state.fail(cause)
        report.log(cause)

    watchdog = stack.enter_context(Watchdog(s.watchdog_minutes, heartbeat, ranks, logs, on_stall))
    if saver:
        stack.callback(saver.close)  # after the watchdog, so that it still watches the last save
    peak = peak_tflops(started.device.name) if s.bf16 or s.fp16 else None
    return Loop(
        settings=s,
        at=at,
        ranks=ranks,
        trainer=run.model,
        data=data,
        records=TrainRecords(s, run.architecture.spec, ranks.world_size, peak),
        report=report,
        saver=saver,
        hooks=hooks,
        stops=stops,
        goodput=goodput,
        watchdog=watchdog,
    )


def _opened_report(
    training: _Training, run: LoadedRun[Trainer], data: BatchSource, at: Position
) -> tuple[Ledger, Report]:
    """Takes over the run's folders, now that it is sure to start, and writes the log's first lines."""
    started = run.started
    s = started.settings
    ranks = started.ranks
    source = started.checked.source
    doubts = []
    if source and _looks_stock(run) and not _may_change_the_model_later(training):
        doubts = resuming.doubts_about_the_model(source, run.model, s, ranks)
    ledger, warnings = resuming.take_over(places.save_folder(s.save), source, ranks)

    reported = ReportedRun(training.job, s, at.iteration, ledger.id, started.checked.resumed)
    with ranks.checked_together():
        report = training.stack.enter_context(reporting(reported, is_first_rank=ranks.is_first))
    training.process.output.write_to(Path(str(s.tensorboard_dir), "megatron.log") if ranks.is_first else None)
    for line in (*summary(run, data), *started.kernels.notes, *run.notes, *doubts):
        report.log(line)
    for warning in (*warnings, *s.warnings, *data.warnings(), *unfinished_decay(s, run.model)):
        report.log(f"Warning: {warning}")
    return ledger, report


def _looks_stock(run: LoadedRun[Trainer]) -> bool:
    """Only a model that keywords seem to describe is ever rebuilt, so only its checkpoints need evidence."""
    return not beyond_keywords(run.architecture.facts) and is_repeatable(run.started.settings)


def _may_change_the_model_later(training: _Training) -> bool:
    """As a hook does, which a user's code may add once the run has begun."""
    return bool(training.callbacks) or training.process.providers.has_own_forward_step


@contextmanager
def _full_disk_named() -> Iterator[None]:
    """Another file on the checkpoints' disk may be the first to find it full."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        place = "the run's folders"
        if isinstance(error.filename, str):
            place = str(Path(error.filename).parent)
        raise TrainingError(not_written("A file", place, str(error.strerror))) from error
