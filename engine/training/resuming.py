"""Starting from a checkpoint: a run that is already finished, loading, and taking over the save folder."""

from pathlib import Path

from pretrain_engine.checkpoints import compatibility, folders, restore
from pretrain_engine.checkpoints.origin import Origin
from pretrain_engine.checkpoints.retention import Ledger
from pretrain_engine.config.keywords import Settings
from pretrain_engine.runtime.ranks import Ranks
from pretrain_engine.runtime.trainer import Trainer
from pretrain_engine.training.architecture import Architecture
from pretrain_engine.training.position import Result
from pretrain_engine.training.preflight import Cleared

_STARTS = {
    "save": "Resuming from {}.",
    "load": "Branching from {}.",
    "pretrained_checkpoint": "The first weights are those of {}.",
}


def result_if_finished(cleared: Cleared, ranks: Ranks) -> Result | None:
    origin, settings = cleared.origin, cleared.settings
    if not origin or not (saved := origin.continued) or saved.iteration < settings.train_iters:
        return None
    if ranks.is_first:
        for folder, damage in origin.damaged.items():
            print(f"Warning: {folder} is damaged: {damage}.")
        if not origin.damaged:  # a kill may have come between publishing and this
            folders.point_trackers_at(origin.folder.parent, saved.iteration)
        print(f"{origin.folder} already has {saved.iteration} steps. Raise train_iters to go on.")
        if changes := compatibility.changes(saved, settings):
            print(f"Nothing was trained with {', '.join(changes)}. For a new run, change `save`.")
    ranks.barrier()
    return Result(saved.iteration, saved.loss, origin.folder)


def load(origin: Origin, trainer: Trainer, architecture: Architecture, s: Settings, ranks: Ranks) -> list[str]:
    """Loads the checkpoint. Returns what the log should say of it."""
    notes = [_STARTS[origin.keyword].format(origin.folder)]
    with ranks.checked_together() as problems:
        vocab_size = architecture.facts.get("vocab_size")
        problems += restore.mismatches(origin, trainer, architecture.tensor_keys, vocab_size)
    with ranks.checked_together():
        notes += restore.restore(origin, trainer, s)
    trainer.gather_weights()
    if origin.keyword == "save" and (s.load or s.pretrained_checkpoint):
        notes.append(f"{s.load or s.pretrained_checkpoint} is not read, since `save` holds a checkpoint.")
    if origin.continued and (changes := compatibility.changes(origin.continued, s)):
        notes.append(f"Changed since then: {', '.join(changes)}.")
    return notes


def take_over(save: Path | None, origin: Origin | None, ranks: Ranks) -> tuple[Ledger, list[str]]:
    """Tidies what a kill or damage has left, now that the run is sure to start. Also returns warnings."""
    own = origin if origin and origin.keyword == "save" else None
    ledger, warnings = Ledger(), []
    if ranks.is_first:
        for folder, damage in origin.damaged.items() if origin else ():
            fate = f"set aside as {folders.set_aside(folder).name}" if own else "passed over"
            warnings.append(f"{folder} is damaged: {damage}. It is {fate}.")
        if save:
            iteration = own.saved.iteration if own and own.saved else 0
            folders.clear_staging(save)
            if own:
                folders.point_trackers_at(save, iteration)
            ledger = Ledger.open(save, iteration)
            ledger.write(save)
    return ranks.from_rank(0, ledger), warnings
