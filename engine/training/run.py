"""One run from start to end: check, start Megatron, build, resume, train, and take it all down."""

import tempfile
from contextlib import ExitStack
from pathlib import Path

from pretrain_engine.checkpoints import compatibility, restore
from pretrain_engine.config.keywords import Settings
from pretrain_engine.config.sizing import ModelShape, peak_tflops
from pretrain_engine.kernels.backend import shortcuts
from pretrain_engine.runtime.device import Device, claimed_device
from pretrain_engine.runtime.failures import failing_together
from pretrain_engine.runtime.output import MegatronOutput
from pretrain_engine.runtime.provider_calls import Providers
from pretrain_engine.runtime.ranks import Ranks, join
from pretrain_engine.runtime.session import megatron_started
from pretrain_engine.runtime.trainer import Trainer
from pretrain_engine.training.architecture import read_architecture
from pretrain_engine.training.datasets import RunData
from pretrain_engine.training.loop import Loop, Result
from pretrain_engine.training.model import build_trainer
from pretrain_engine.training.preflight import Cleared, Resume, preflight
from pretrain_engine.training.report import reporting
from pretrain_engine.training.saving import Position, Saver
from pretrain_engine.training.summary import summary, unfinished_decay


def execute(settings: Settings, providers: Providers) -> Result:
    with claimed_device() as device:
        ranks = join(device, settings.distributed_backend, settings.distributed_timeout_minutes)
        with failing_together(ranks), MegatronOutput() as output, ExitStack() as stack:
            cleared = preflight(settings, device, ranks)
            if (resume := cleared.resume) and resume.saved.iteration >= settings.train_iters:
                if ranks.is_first:
                    print(f"{resume.folder} already has {resume.saved.iteration} steps. Raise train_iters to go on.")
                    if changes := compatibility.changes(resume.saved, settings):
                        print(f"Nothing was trained with {', '.join(changes)}. For a new run, change `save`.")
                return Result(resume.saved.iteration, resume.saved.loss, resume.folder)
            return _train(cleared, providers, device, ranks, output, stack)


def _train(
    cleared: Cleared,
    providers: Providers,
    device: Device,
    ranks: Ranks,
    output: MegatronOutput,
    stack: ExitStack,
) -> Result:
    settings, tokenizer, resume = cleared.settings, cleared.tokenizer, cleared.resume
    tokenizer_folder = None
    if tokenizer and not tokenizer.loads_by_name:  # Megatron takes only a folder or a hub id
        tokenizer_folder = stack.enter_context(tempfile.TemporaryDirectory())
        tokenizer.backend.save_pretrained(tokenizer_folder)
    args = stack.enter_context(megatron_started(settings, device, ranks, output, tokenizer_folder))
    stack.enter_context(shortcuts(device))

    at = Position()
    if resume:
        saved = resume.saved
        at = Position(saved.iteration, saved.consumed_samples, saved.consumed_tokens, saved.loss)
    Trainer.set_position(at.iteration, at.samples)
    data = RunData(providers.datasets, settings, device, ranks, resume)
    trainer = build_trainer(providers, settings, args, device, output)
    stack.callback(trainer.close)
    architecture = read_architecture(trainer, args, ranks)
    with output.captured():
        notes = _resume(resume, trainer, architecture.tensor_keys, settings, ranks) if resume else []

    report = stack.enter_context(reporting(settings, ranks.is_first, at.iteration))
    output.write_to(Path(str(settings.tensorboard_dir), "megatron.log") if ranks.is_first else None)
    for line in (*summary(settings, device, ranks.world_size, architecture.parameters, data), *notes):
        report.say(line)
    for warning in (*settings.warnings, *data.warnings(), *unfinished_decay(settings, trainer)):
        report.say(f"Warning: {warning}")

    saver = None
    if settings.save:
        saver = Saver(Path(settings.save), settings, device, ranks, output, trainer, data, architecture, tokenizer)
    flops = ModelShape.of(trainer.config, args.token_id_limit or args.vocab_size).flops_per_token(settings.seq_length)
    peak = peak_tflops(device.name) if settings.bf16 or settings.fp16 else None
    feeds = data.training_feeds(at.samples, settings.train_iters - at.iteration)
    for feed in filter(None, feeds):
        stack.callback(feed.close)
    return Loop(settings, trainer, data, report, saver, flops / ranks.world_size, peak).train(at, list(feeds))


def _resume(resume: Resume, trainer: Trainer, tensor_keys: set[str], settings: Settings, ranks: Ranks) -> list[str]:
    """Loads the checkpoint. Returns what the log should say of it."""
    with ranks.checked_together() as problems:
        problems += restore.tensor_problems(resume.folder, trainer)
        problems += restore.unused_tensors(resume.folder, tensor_keys)
    notes = [
        f"Resuming from {resume.folder}.",
        *restore.restore(resume.folder, resume.saved, trainer, settings),
    ]
    if changes := compatibility.changes(resume.saved, settings):
        notes.append(f"Changed since then: {', '.join(changes)}.")
    return notes
