import os
from pathlib import Path
from typing import Annotated

import typer

from pretrain_engine.cli.convert import ReplaceRecipe, write_recipe
from pretrain_engine.config.errors import ConfigError, Problem
from pretrain_engine.config.foreign.translation import Translation
from pretrain_engine.pretrain import PretrainEngine


def megatron(
    flags: Annotated[list[str] | None, typer.Argument(metavar="FLAG...", help="Those of pretrain_gpt.py.")] = None,
    recipe: Annotated[
        Path | None, typer.Option("--write-recipe", metavar="FILE", help="Write the job as a recipe, and do not train.")
    ] = None,
    overwrite: ReplaceRecipe = False,
    no_save: Annotated[
        bool, typer.Option("--no-save", help="Keep no checkpoint of a long run without --save.")
    ] = False,
) -> None:
    """Train as Megatron-LM's pretrain_gpt.py does with these flags. Under torchrun: -m pretrain_engine megatron."""
    from pretrain_engine.config.foreign.megatron import command_line  # the other commands need not wait for these
    from pretrain_engine.config.foreign.megatron.job import translate

    if overwrite and not recipe:
        cause = "--overwrite is for the file of --write-recipe. A run overwrites no checkpoint."
        raise ConfigError(Problem(cause, "Remove it, or add --write-recipe FILE."))
    processes = int(os.environ.get("WORLD_SIZE", "1"))
    options = command_line.options_in(flags or [])
    if no_save and any(flag == "--save" for flag, _ in options):
        raise ConfigError(Problem("--no-save and --save are both given.", "Keep one."))
    job = translate(
        options, Translation(), {"save": False} if no_save else {}, processes=processes, is_for_this_machine=True
    )
    is_first = os.environ.get("RANK", "0") == "0"
    if recipe:
        if is_first:
            write_recipe(job, "Megatron-LM's flags", recipe, overwrite=overwrite)
        return
    engine = PretrainEngine(**job.keywords)
    for line in job.account() if is_first else ():
        print(line, flush=True)
    try:
        engine.run()
    except ConfigError as error:
        advice = "Here those are --save FOLDER and --no-save."
        raise type(error)(
            *(each.with_advice(advice) if "save=False" in each.fix else each for each in error.details)
        ) from error
