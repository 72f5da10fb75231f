from pathlib import Path
from typing import Annotated

import typer

from pretrain_engine.checkpoints import folders
from pretrain_engine.checkpoints.evidence import Evidence
from pretrain_engine.checkpoints.metadata import CheckpointMetadata
from pretrain_engine.cli.options import require_one_process


def average(
    checkpoints: Annotated[
        list[Path], typer.Argument(metavar="CHECKPOINT...", help="iter_* folders. A save folder means its newest.")
    ],
    output: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder.")],
    check: Annotated[bool, typer.Option(help="See whether a hook of yours changed an input's model.")] = True,
) -> None:
    """Write a checkpoint with the mean weights of several."""
    require_one_process("average")
    found = [folders.require(path.expanduser()) for path in checkpoints]

    from pretrain_engine.checkpoints.averaging import write_average

    def contradiction(checkpoint: Path) -> str | None:
        if not (check and Evidence.of(CheckpointMetadata.read(checkpoint).model)):
            return None
        from pretrain_engine.pretrain import load_providers
        from pretrain_engine.training import average_check

        return average_check.contradiction(load_providers({}), checkpoint)

    write_average(found, output.expanduser(), contradiction)
    print(f"Wrote the mean of {', '.join(map(str, found))} to {output}.")
