"""Takes a save folder back to before a spike, so that the next start-up goes on from there."""

from pathlib import Path

from pretrain_engine.checkpoints import checksums, folders, retention
from pretrain_engine.checkpoints.retention import Ledger
from pretrain_engine.config.keywords import Settings
from pretrain_engine.runtime.ranks import Ranks, SharedTrainingError
from pretrain_engine.training.report import Report
from pretrain_engine.training.spikes import SpikeGuard


def roll_back(first: int, spikes: SpikeGuard, s: Settings, ledger: Ledger, report: Report, ranks: Ranks) -> None:
    """`first` is the first step to leave out. No save may be under way. Every rank must call it.

    After a kill in here, the run goes on from a checkpoint that is left, and meets the same spike again.
    """
    save = Path(str(s.save))
    checkpoints = ranks.from_rank(0, folders.by_iteration(save))
    target = _target(first, checkpoints, s, ranks)
    spikes.leave_out_from(max(first, target + 1))
    where = checkpoints.get(target, "the run's start")
    left_out = [step for step in spikes.skipped if step > target]
    report.log(f"Rolling back to {where}, to go on without {in_ranges(left_out)}.")
    if ranks.is_first:
        if target in checkpoints:
            folders.point_trackers_at(save, target)
        else:
            folders.remove_trackers(save)
        for folder in (folder for iteration, folder in checkpoints.items() if iteration > target):
            report.log(_discarded(folder, ledger))
        ledger.rollback = {"to": target, "decisions": spikes.decisions()}
        ledger.write(save)


def _target(first: int, checkpoints: dict[int, Path], s: Settings, ranks: Ranks) -> int:
    """The newest sound checkpoint before `first`, or else the nearest thing to it."""
    earlier = [iteration for iteration in checkpoints if iteration < first]
    for iteration in earlier:
        if _is_sound(checkpoints[iteration], ranks):
            return iteration
    began = s.timeline.past.began.iteration
    has_pruned = min(checkpoints, default=began) > began + s.save_interval
    source = s.load or s.pretrained_checkpoint
    may_be_gone = bool(checkpoints and source and not ranks.from_rank(0, Path(source).expanduser().exists()))
    if not (earlier or has_pruned or may_be_gone):
        return began
    for iteration in reversed(checkpoints):
        if iteration >= first and _is_sound(checkpoints[iteration], ranks):
            return iteration
    raise SharedTrainingError(
        f"A spike calls for a rollback, and every checkpoint in {s.save} is damaged. Restore one from a copy, and run "
        "the same command again."
    )


def _is_sound(folder: Path, ranks: Ranks) -> bool:
    return checksums.shared_damage(folder, ranks) is None


def _discarded(folder: Path, ledger: Ledger) -> str:
    if retention.is_wholly_of(ledger.id, folder):
        folders.delete(folder)
        return f"Deleted {folder}, which the spike may have harmed."
    return f"{folder} is set aside as {folders.set_aside(folder, 'rolled_back').name}."


def in_ranges(steps: list[int]) -> str:
    """`steps 3 to 7, 12`."""
    ranges: list[list[int]] = []
    for step in steps:
        if ranges and ranges[-1][1] == step - 1:
            ranges[-1][1] = step
        else:
            ranges.append([step, step])
    spelt = ", ".join(str(first) if first == last else f"{first} to {last}" for first, last in ranges)
    return f"step{'s' if len(steps) > 1 else ''} {spelt}"
