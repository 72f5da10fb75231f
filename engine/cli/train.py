import os
from typing import Annotated

import typer

from pretrain_engine.cli.options import RecipeAndKeywords
from pretrain_engine.config.data_checks import missing_data
from pretrain_engine.config.errors import ConfigError, Problem, raise_if_any
from pretrain_engine.config.layout_checks import layout_problems
from pretrain_engine.config.recipes import Recipe
from pretrain_engine.launch.local import note_interruption, train_on_processes
from pretrain_engine.pretrain import launch_of
from pretrain_engine.rl.engine import engine_of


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
        raise_if_any([*launch.request.problems_of(lambda s: layout_problems(s, nproc), missing_data), *launch.missing])
        if launch.options.rollout_devices and not launch.references.get("rollout_urls"):
            raise ConfigError(
                Problem(
                    "launch.rollout_devices has `launch` start servers, which `train` does not.",
                    "Use `launch`, give rollout_urls, or remove it to generate on the trainer's devices.",
                    keywords=["launch.rollout_devices", "launch"],
                )
            )
    if nproc > 1:
        raise typer.Exit(train_on_processes(nproc, arguments or [], interrupted_status=interrupted_status))
    stopped_by = engine.run().stopped_by
    if stopped_by and stopped_by.startswith(("SIG", "exit_")):  # `stop` and a callback mean the run to end
        note_interruption()
        if interrupted_status:
            raise typer.Exit(interrupted_status)
