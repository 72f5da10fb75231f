"""What training does about its checkpoint beyond loading it: a finished run, a changed model, and tidying up."""

from pathlib import Path
from typing import Any

from pretrain_engine.checkpoints import compatibility, folders
from pretrain_engine.checkpoints.evidence import Evidence
from pretrain_engine.checkpoints.retention import Ledger
from pretrain_engine.checkpoints.source import CheckpointSource
from pretrain_engine.config.keywords import Settings
from pretrain_engine.models.keywords import differing
from pretrain_engine.runtime.ranks import Ranks
from pretrain_engine.runtime.trainer import Trainer
from pretrain_engine.training import probing
from pretrain_engine.training.data_order import DataOrder
from pretrain_engine.training.position import Result
from pretrain_engine.training.preflight import PreflightResult


def result_if_finished(checked: PreflightResult, length_keyword: str, ranks: Ranks) -> Result | None:
    source = checked.source
    saved = checked.continued
    settings = checked.settings
    if not source or not saved or saved.iteration < settings.train_iters:
        return None
    if ranks.is_first:
        for folder, damage in source.damaged.items():
            print(f"Warning: {folder} is damaged: {damage}.")
        if not source.damaged:  # a kill may have come between publishing and this
            folders.point_trackers_at(source.folder.parent, saved.iteration)
        given = next((name for name in ("train_tokens", "train_samples") if settings.value(name)), length_keyword)
        advice = "Append a stage" if settings.stages else f"Raise {given}"
        print(f"{source.folder} already has {saved.iteration} steps. {advice} to go on.")
        changes = compatibility.changes(saved, settings)
        if changes:
            print(f"Nothing was trained with {', '.join(changes)}. For a new run, change `save`.")
    ranks.barrier()
    return Result(saved.iteration, saved.loss, source.folder)


def doubts_about_the_model(source: CheckpointSource, trainer: Trainer, s: Settings, ranks: Ranks) -> list[str]:
    """A warning and no refusal, since a branch may mean to change the model. Every rank must call it."""
    evidence = Evidence.of(source.saved.model) if source.saved else None
    if not (evidence and source.saved) or changed_functions(source.saved.keywords, s):
        return []
    contradiction = probing.contradiction(evidence, trainer, s, ranks)
    if contradiction is None:
        return []
    return [
        f"Warning: This run's model is not the one that trained {source.folder}: {contradiction}. "
        "To go on with that one, give the model provider and the callbacks of that run."
    ]


def changed_functions(before: dict[str, Any], s: Settings) -> list[str]:
    """The keywords by which the same weights now give other losses."""
    return [
        name for name in differing(before, s.as_keywords()) if name not in ("vocab_size", "max_position_embeddings")
    ]


def take_over(
    save: Path | None, source: CheckpointSource | None, order: DataOrder | None, ranks: Ranks, *, is_first_start: bool
) -> tuple[Ledger, list[str]]:
    """Tidies what a kill or damage has left, now that the run is sure to start. Also returns warnings."""
    own = source if source and source.keyword == "save" else None
    ledger = Ledger()
    warnings = []
    if ranks.is_first:
        for folder, damage in source.damaged.items() if source else ():
            fate = "passed over"
            if own:
                fate = f"set aside as {folders.set_aside(folder).name}"
            warnings.append(f"{folder} is damaged: {damage}. It is {fate}.")
        if save:
            iteration = own.past.at.iteration if own else 0
            if source and not (own or is_first_start):  # a branch has rolled back to its start
                iteration = source.past.at.iteration
            folders.clear_staging(save)
            if own:
                folders.point_trackers_at(save, iteration)
            ledger = Ledger.open(save, iteration)
            ledger.data_order = order.as_json() if order else None
            if is_first_start and not own:  # it may be another run's, which left no checkpoint
                ledger.rollback = None
            ledger.write(save)
    return ranks.from_rank(0, ledger), warnings
