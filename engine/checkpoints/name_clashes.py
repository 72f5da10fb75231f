"""Files of the user's in a save folder that have a name which the engine needs there. Imports no torch."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from pretrain_engine.checkpoints import folders
from pretrain_engine.config.errors import Problem

# What each of ours holds. After a power cut, one may also be empty or all zeros.
_CONTENTS = {
    "state.json": rb'"state": "[a-z]+",\s+"cause": ',
    "run.json": rb'\A\{\s*"id": "[0-9a-f]{16}"',
    "progress.json": rb'\A\{\s*"run_id": "[0-9a-f]{16}"',
    "launch/job.json": rb'\A\{\s*"(slurm_jobs|host)": ',
    ".lock": rb"\Aprocess \d+ on ",
    "stop": rb"\A\s*\Z",
}


def name_clashes(save: Path) -> Iterator[Problem]:
    for path in _not_ours(save):
        yield Problem(
            f"{path} is not this engine's, which needs that name in a save folder.",
            "Move it away, or give `save` a folder of its own.",
        )


def _not_ours(save: Path) -> Iterator[Path]:
    for name, content in _CONTENTS.items():
        path = save / name
        with suppress(OSError):  # it is not there
            if path.is_dir():
                yield path
                continue
            with path.open("rb") as file:
                head = file.read(2**20).strip(b"\0")
            if head and not re.search(content, head):
                yield path
    staging = folders.staging_of(save)
    with suppress(OSError):
        if staging.is_file() or not all(name.startswith(("iter_", ".")) for name in os.listdir(staging)):
            yield staging
