"""Turns every rank's snapshot into one published checkpoint. It may run beside the training."""

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from torch.distributed import checkpoint as dcp

from pretrain_engine.checkpoints import checksums, folders
from pretrain_engine.checkpoints.metadata import CheckpointMetadata
from pretrain_engine.checkpoints.snapshot import Snapshot
from pretrain_engine.runtime.files import os_error_behind
from pretrain_engine.runtime.megatron_compat.checkpoint_writing import GapTolerantPlanner
from pretrain_engine.runtime.ranks import Ranks, SharedTrainingError


class _Files(dcp.FileSystemWriter):
    """It syncs each file that it writes."""

    names: frozenset[str] = frozenset()  # of this rank's. The folder has every rank's, so none lists it

    def write_data(self, plan: Any, planner: Any) -> Any:
        try:
            written = super().write_data(plan, planner)
        except RuntimeError as error:  # all that `torch.save` says of a full disk is "unexpected pos"
            raise os_error_behind(error) or error from None
        self.names = frozenset(result.storage_data.relative_path for result in written.wait())
        return written


def write(
    snapshot: Snapshot,
    metadata: CheckpointMetadata,
    small_files: dict[str, bytes],
    save: Path,
    ranks: Ranks,
    before_publishing: Callable[[], None],
) -> None:
    """Every rank must call it, and rank 0's `small_files` count. A failure is the same on all."""
    iteration = metadata.iteration
    staged = folders.folder_of(folders.staging_of(save), iteration)
    counters = ranks.merged_on_the_first(snapshot.counters, partial(max, key=_completeness))
    try:
        poisoned = ranks.first(snapshot.poisoned)
        if poisoned:
            raise SharedTrainingError(
                f"Step {iteration} is not saved, because {poisoned} holds NaN or infinity. Earlier checkpoints are "
                "untouched. Run again from there; if it recurs, lower lr, and check what else changes the weights."
            )
        with _failing_alike(ranks, save, iteration):
            if ranks.is_first:
                folders.clear_staging(save)
                for name, content in small_files.items():
                    (staged / name).parent.mkdir(parents=True, exist_ok=True)
                    (staged / name).write_bytes(content)
        digests: dict[str, str] = {}
        with _failing_alike(ranks, save, iteration):
            planner = GapTolerantPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
            files = _Files(staged, per_thread_copy_ahead=0)  # above 0, this thread would start CUDA on GPU 0
            dcp.save(snapshot.entries, storage_writer=files, planner=planner, process_group=ranks.group)
            digests = {name: checksums.digest(staged / name) for name in files.names}
        digests = ranks.merged_on_the_first(digests, operator.or_)
        with _failing_alike(ranks, save, iteration):
            if ranks.is_first:
                replace(metadata, counters=metadata.counters | counters).write(staged)
                checksums.write(staged, digests)
                before_publishing()
                folders.publish(save, iteration, synced=digests)
    except SharedTrainingError:
        if ranks.is_first:
            folders.clear_staging(save)
        raise


def _completeness(counters: dict[str, Any]) -> tuple[int, bool]:
    """A rank whose weights are all frozen knows neither the optimizer's steps nor its loss scale."""
    return counters["optimizer_steps"], counters["loss_scale"] is not None


@contextmanager
def _failing_alike(ranks: Ranks, save: Path, iteration: int) -> Iterator[None]:
    reason = None
    try:
        yield
    except (OSError, dcp.CheckpointException) as error:
        if isinstance(error, dcp.CheckpointException):
            cause = next(iter(error.failures.values()))[0]
        else:
            cause = error
        if not isinstance(cause, OSError):
            raise RuntimeError(f"The checkpoint of step {iteration} failed: {error}") from None
        reason = cause.strerror or str(cause)
    reason = ranks.first(reason)
    if reason:
        raise SharedTrainingError(not_written(f"The checkpoint of step {iteration}", save, reason))


def not_written(what: str, folder: Path | str, reason: str) -> str:
    return (
        f"{what} could not be written in {folder}: {reason}. Earlier checkpoints are whole. "
        "Make room there (keep_last limits their number), and run the same command again."
    )
