import os
from typing import Annotated

import typer

from pretrain_engine.cli.options import RecipeAndKeywords
from pretrain_engine.config.checks import layout_problems, missing_data
from pretrain_engine.config.errors import raise_if_any
from pretrain_engine.config.recipes import Recipe
from pretrain_engine.launch.local import train_on_processes
from pretrain_engine.pretrain import engine_of, launch_of


def train(
    arguments: RecipeAndKeywords = None,
    nproc: Annotated[int, typer.Option(min=1, help="Processes to start on this machine, one a GPU.")] = 1,
) -> None:
    """Train a model, or resume the run in `save`."""
    engine = engine_of(Recipe.of(arguments or []))
    if (
        nproc > 1 or "WORLD_SIZE" not in os.environ
    ):  # at once, and not after torch's import. A job's ranks report together
        raise_if_any(launch_of(engine).request.problems_of(lambda s: layout_problems(s, nproc), missing_data))
    if nproc > 1:
        raise typer.Exit(train_on_processes(nproc, arguments or []))
    engine.run()
