from pathlib import Path
from typing import Annotated

import typer

from pretrain_engine.checkpoints import folders
from pretrain_engine.cli.options import Overwrite


def export(
    checkpoint: Annotated[Path, typer.Argument(help="A save folder (its newest checkpoint) or an iter_* folder.")],
    output: Annotated[Path, typer.Option(metavar="DIR", help="The folder to write.")],
    overwrite: Overwrite = False,
) -> None:
    """Write a checkpoint as a Hugging Face folder."""
    folder = folders.require(checkpoint)

    from pretrain_engine.hf import export as exporting

    saved = exporting.export(folder, output, overwrite=overwrite)
    bare = "" if saved.tokenizer else " It has no tokenizer: the run's was not a Hugging Face one."
    print(f"Exported {folder} to {output}.{bare}")
