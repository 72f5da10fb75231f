import os
from typing import Annotated

import typer

from pretrain_engine.cli.options import RecipeAndKeywords
from pretrain_engine.config.errors import raise_if_any
from pretrain_engine.config.recipes import Recipe
from pretrain_engine.launch.local import note_interruption, train_on_processes
from pretrain_engine.pretrain import engine_of, launch_of


def train(
    arguments: RecipeAndKeywords = None,
    nproc: Annotated[int, typer.Option(min=1, help="Processes to start on this machine, one a GPU.")] = 1,
    interrupted_status: Annotated[
        int,
        typer.Option(min=0, max=255, help="The exit status when a signal or an exit_* keyword has left steps to do."),
    ] = 0,
) -> None:
    """Train a model, or resume the run in `save`."""
    engine = engine_of(Recipe.of(arguments or []))
    # At once, and not after torch's import. A job's ranks report together.
    if nproc > 1 or "WORLD_SIZE" not in os.environ:
        launch = launch_of(engine)
        raise_if_any(launch.problems_in_the_foreground(nproc))
    if nproc > 1:
        raise typer.Exit(train_on_processes(nproc, arguments or [], interrupted_status=interrupted_status))
    stopped_by = engine.run().stopped_by
    if stopped_by and stopped_by.startswith(("SIG", "exit_")):  # `stop` and a callback mean the run to end
        note_interruption()
        if interrupted_status:
            raise typer.Exit(interrupted_status)
