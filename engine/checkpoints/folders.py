"""The layout of a save folder: finding checkpoints, and publishing a finished one. Imports no torch."""

import re
import shutil
from pathlib import Path

from pretrain_engine.checkpoints import description
from pretrain_engine.config.errors import ConfigError
from pretrain_engine.runtime import files

_TRACKERS = ("latest_train_state.pt", "latest_checkpointed_iteration.txt")  # Megatron's


def folder_of(save: Path, iteration: int) -> Path:
    return save / f"iter_{iteration:07d}"


def staging_of(save: Path) -> Path:
    return save / ".incomplete"


def newest(save: Path) -> Path | None:
    """A checkpoint gets its name only once it is whole, so the names are all that need be read."""
    found = {int(match[1]): path for path in save.glob("iter_*") if (match := re.fullmatch(r"iter_(\d+)", path.name))}
    return found[max(found)] if found else None


def find(path: Path) -> Path | None:
    """The checkpoint that a save folder or an `iter_*` folder stands for."""
    return path if (path / description.FILE).is_file() else newest(path)


def require(path: Path) -> Path:
    if found := find(path):
        return found
    problem = "holds no checkpoint" if path.exists() else "does not exist"
    raise ConfigError(f"{path} {problem}. Give a run's `save` folder, or one of the iter_* folders in it.")


def clear_staging(save: Path) -> None:
    """Removes what a save that was killed has left."""
    shutil.rmtree(staging_of(save), ignore_errors=True)


def publish(save: Path, iteration: int) -> None:
    """Moves the staged checkpoint into place, and then Megatron's tracker files."""
    staging = staging_of(save)
    staged = folder_of(staging, iteration)
    for path in staged.rglob("*"):
        files.sync(path)
    files.publish(staged, folder_of(save, iteration))
    for tracker in _TRACKERS:
        files.publish(staging / tracker, save / tracker)
    clear_staging(save)
