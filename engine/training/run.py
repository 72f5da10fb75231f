"""One run from start to end: check, start Megatron, build, resume, train, and take it all down."""

import errno
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pretrain_engine.callbacks.base import Callback
from pretrain_engine.checkpoints.lock import SaveLock
from pretrain_engine.checkpoints.saved_model import PROVENANCE, facts_beyond_keywords
from pretrain_engine.checkpoints.writer import not_written
from pretrain_engine.config.errors import Problem, TrainingError
from pretrain_engine.config.keywords import Settings
from pretrain_engine.config.resolve import Request
from pretrain_engine.config.sizing import ModelShape, peak_tflops
from pretrain_engine.kernels.backend import running_kernels
from pretrain_engine.kernels.selection import select
from pretrain_engine.runtime.device import Device, claimed_device
from pretrain_engine.runtime.failures import failing_together
from pretrain_engine.runtime.output import MegatronOutput
from pretrain_engine.runtime.provider_calls import Providers, accepts
from pretrain_engine.runtime.ranks import Ranks, join
from pretrain_engine.runtime.run_state import RunState
from pretrain_engine.runtime.session import megatron_started
from pretrain_engine.runtime.signals import Signals
from pretrain_engine.runtime.trainer import Trainer
from pretrain_engine.runtime.watchdog import Watchdog
from pretrain_engine.training import resuming
from pretrain_engine.training.architecture import read_architecture
from pretrain_engine.training.batch_source import BatchSource
from pretrain_engine.training.goodput import Goodput
from pretrain_engine.training.hooks import Hooks, built_in_callbacks
from pretrain_engine.training.loop import Loop
from pretrain_engine.training.metrics import TrainRecords
from pretrain_engine.training.model import build_trainer
from pretrain_engine.training.position import Position, Result
from pretrain_engine.training.preflight import PreflightResult, preflight, tokenizer_folder
from pretrain_engine.training.probing import is_repeatable
from pretrain_engine.training.report import reporting
from pretrain_engine.training.saving import Saver
from pretrain_engine.training.stopping import Stops
from pretrain_engine.training.summary import summary, unfinished_decay

type BatchSourceFactory = Callable[[PreflightResult, Device, Ranks], BatchSource]


@dataclass(frozen=True)
class _Job:
    providers: Providers
    feeding: BatchSourceFactory
    callbacks: list[Callback]
    references: dict[str, Any]
    started: float  # on the monotonic clock
    device: Device
    ranks: Ranks
    signals: Signals
    output: MegatronOutput
    state: RunState


def execute(
    request: Request,
    providers: Providers,
    feeding: BatchSourceFactory,
    callbacks: list[Callback],
    references: dict[str, Any],
    started: float,
) -> Result:
    """`references` name the providers and the callbacks, for `config.yaml`."""
    with claimed_device() as device:
        ranks = join(device, request.value("distributed_backend"), request.value("distributed_timeout_minutes"))
        with (
            Signals() as signals,
            SaveLock() as lock,
            RunState(ranks.is_first) as state,
            failing_together(ranks),
            _full_disk_named(),
            MegatronOutput() as output,
            ExitStack() as stack,
        ):
            checked = preflight(request, callbacks, device, ranks, lock)
            with ranks.checked_together() as problems:
                problems += _forward_step_problems(checked.settings, providers)
            _note_the_start(state, checked)
            if not (result := resuming.result_if_finished(checked, ranks)):
                job = _Job(providers, feeding, callbacks, references, started, device, ranks, signals, output, state)
                with checked.guard.explaining() if checked.guard else nullcontext():
                    result = _train(job, checked, stack)
            state.end(result.iteration, result.stopped_by)
            return result


def _forward_step_problems(s: Settings, providers: Providers) -> Iterator[Problem]:
    if s.flags.get("overlap_moe_expert_parallel_comm") and not accepts(providers.forward_step, "return_schedule_plan"):
        yield Problem(
            "overlap_moe_expert_parallel_comm=True needs a forward_step that takes return_schedule_plan, and then "
            "returns model.build_schedule_plan(...) in place of the output.",
            "Add that, or remove the flag.",
            keywords=["overlap_moe_expert_parallel_comm", "forward_step"],
        )


def _note_the_start(state: RunState, checked: PreflightResult) -> None:
    s, continued = checked.settings, checked.source and checked.source.continued
    if s.save:
        places = {"save": str(Path(s.save).absolute()), "logs": str(Path(str(s.tensorboard_dir)).absolute())}
        first = continued.iteration if continued else 0
        state.begin(Path(s.save).absolute(), train_iters=s.train_iters, first_iteration=first, **places)


def _train(job: _Job, checked: PreflightResult, stack: ExitStack) -> Result:
    tokenizer, source = checked.tokenizer, checked.source
    ranks, output = job.ranks, job.output
    continued = source.continued if source else None
    kept = continued.counters.get("kernels") if continued else None
    kernels = select(checked.settings, job.device, ranks, checked.tokenizer_size, kept)
    stack.enter_context(kernels.applied())
    s, device = kernels.settings, kernels.device
    checked = replace(checked, settings=s)
    save, logs = Path(s.save) if s.save else None, Path(str(s.tensorboard_dir))
    importer = resuming.importer_of(checked.inherited, ranks)
    args = stack.enter_context(
        megatron_started(s, device, ranks, output, stack.enter_context(tokenizer_folder(tokenizer)))
    )
    if tokenizer:  # for preparing text, since Megatron's `tokenizer_model` may be a converted copy
        args.tokenizer_source = tokenizer.name
        args.tokenizer_fingerprint = tokenizer.identity["fingerprint"]
        is_from_the_hub = not Path(str(s.tokenizer_model)).expanduser().exists()
        args.tokenizer_given = s.tokenizer_model if is_from_the_hub else None
    stack.enter_context(running_kernels(s, device))

    own = source if source and source.keyword == "save" else None
    at = Position.after(continued)
    Trainer.set_position(at.iteration, at.samples)
    data = job.feeding(checked, device, ranks)
    stack.callback(data.close)
    trainer = build_trainer(job.providers, s, args, device, output)
    stack.callback(trainer.close)
    architecture = read_architecture(trainer, s, args, ranks)
    if checked.inherited.provenance:
        architecture.facts[PROVENANCE] = checked.inherited.provenance
    # Only a model that keywords seem to describe is ever rebuilt, and only a user's code can make it another.
    is_stock = not facts_beyond_keywords(architecture.facts) and is_repeatable(s)
    changes_it_later = bool(job.callbacks) or job.providers.has_own_forward_step
    with output.captured():
        notes = resuming.load(checked, importer, trainer, architecture, ranks)
    if source and is_stock and not changes_it_later:
        notes += resuming.doubts_about_the_model(source, trainer, s, ranks)
    ledger, warnings = resuming.take_over(save, source, ranks)

    with ranks.checked_together():
        report = stack.enter_context(reporting(s, job.references, ranks.is_first, at.iteration, ledger.id, own))
    output.write_to(logs / "megatron.log" if ranks.is_first else None)
    for line in (*summary(kernels, ranks.world_size, trainer, architecture.parameters, data), *kernels.notes, *notes):
        report.log(line)
    for warning in (*warnings, *s.warnings, *data.warnings(), *unfinished_decay(s, trainer)):
        report.log(f"Warning: {warning}")

    data.begin(at, trainer, architecture, report)
    stops = Stops(s, ranks, job.signals, job.state, job.started)
    hooks = Hooks([*built_in_callbacks(s, ranks, stack), *job.callbacks], s, ranks, trainer, report, stops)
    if continued:
        hooks.load_states(continued.callbacks)
    saver = None
    if save:
        with ranks.checked_together():
            newest = own.folder if own else None
            saver = Saver(
                *(save, s, device, ranks, output, trainer, data, architecture, tokenizer, ledger, report, newest),
                kernels=kernels.record(),
                takes_evidence=is_stock and (changes_it_later or s.own_model or "spec" in s.flags),
            )
    earlier = continued.seconds if own and continued else {}
    goodput = Goodput(save if ranks.is_first else None, ledger.id, earlier, job.started)
    stack.callback(goodput.note)

    def on_stall(cause: str, quiet_seconds: float) -> None:
        goodput.lose(quiet_seconds)
        job.state.fail(cause)
        report.log(cause)

    watchdog = stack.enter_context(Watchdog(s.watchdog_minutes, ranks, logs, on_stall))
    trainer.on_micro_batch = watchdog.beat
    if saver:
        stack.callback(saver.close)
    shape = ModelShape.of(trainer.config, args.token_id_limit or args.vocab_size)
    records = TrainRecords(s, shape, ranks.world_size, peak_tflops(device.name) if s.bf16 or s.fp16 else None)
    return Loop(
        settings=s,
        at=at,
        ranks=ranks,
        trainer=trainer,
        data=data,
        records=records,
        report=report,
        saver=saver,
        hooks=hooks,
        stops=stops,
        goodput=goodput,
        watchdog=watchdog,
    ).train()


@contextmanager
def _full_disk_named() -> Iterator[None]:
    """Another file on the checkpoints' disk may be the first to find it full."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        place = Path(error.filename).parent if isinstance(error.filename, str) else "the run's folders"
        raise TrainingError(not_written("A file", place, str(error.strerror))) from error
