from pathlib import Path
from typing import Annotated

import typer

from pretrain_engine.checkpoints import folders


def average(
    checkpoints: Annotated[
        list[Path], typer.Argument(metavar="CHECKPOINT...", help="iter_* folders. A save folder means its newest.")
    ],
    output: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder.")],
) -> None:
    """Write a checkpoint with the mean weights of several."""
    found = [folders.require(path.expanduser()) for path in checkpoints]

    from pretrain_engine.checkpoints.averaging import write_average

    write_average(found, output.expanduser())
    print(f"Wrote the mean of {', '.join(map(str, found))} to {output}.")
