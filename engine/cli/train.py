from typing import Annotated

import typer

from pretrain_engine.config.assignments import read_assignments
from pretrain_engine.config.checks import layout_problems, missing_data
from pretrain_engine.config.errors import raise_if_any
from pretrain_engine.config.resolve import Request
from pretrain_engine.launch.local import train_on_processes
from pretrain_engine.pretrain import PretrainEngine


def train(
    keywords: Annotated[
        list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="PretrainEngine's keywords.")
    ] = None,
    nproc: Annotated[int, typer.Option(min=1, help="Processes to start on this machine, one a GPU.")] = 1,
) -> None:
    """Train a model, or resume the run in `save`."""
    assignments = keywords or []
    values = read_assignments(assignments)
    if nproc == 1:
        PretrainEngine(**values).run()
        return
    raise_if_any(Request(values).problems_of(lambda settings: layout_problems(settings, nproc), missing_data))
    raise typer.Exit(train_on_processes(nproc, assignments))
