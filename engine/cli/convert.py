import os
from pathlib import Path
from typing import Annotated

import typer

from pretrain_engine.config.errors import ConfigError, Problem
from pretrain_engine.config.foreign.translation import Translation
from pretrain_engine.runtime.files import replace_text

ReplaceRecipe = Annotated[bool, typer.Option("--overwrite", help="Replace the recipe if it is there.")]


def convert(
    file: Annotated[Path, typer.Argument(help="A NeMo or Cerebras YAML, or a YAML of Megatron's flags.")],
    output: Annotated[Path, typer.Option(metavar="RECIPE", help="The recipe to write.")],
    assignments: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=VALUE]...", help="The file's own keys and variables, or the engine's keywords."),
    ] = None,
    overwrite: ReplaceRecipe = False,
) -> None:
    """Turn another trainer's job file into a recipe."""
    from pretrain_engine.config.foreign import convert as formats  # OmegaConf takes a moment to import

    if output.exists() and file.exists() and output.samefile(file):
        raise ConfigError(Problem(f"--output {output} is the job's own file.", "Give another."))
    trainer, job = formats.convert(file, assignments or [])
    write_recipe(job, f"{file.name}, a job of {trainer}", output, overwrite=overwrite)


def write_recipe(job: Translation, origin: str, path: Path, *, overwrite: bool) -> None:
    if os.path.lexists(path) and not overwrite:
        raise ConfigError(Problem(f"{path} is already there.", "Give another name, or add --overwrite."))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.is_dir():
            raise ConfigError(Problem(f"{path} is a folder.", "Give the name of a file."))
        replace_text(path, job.recipe(origin))
    except OSError as error:
        raise ConfigError(Problem(f"{path} cannot be written: {error.strerror}.", "Choose another folder.")) from error
    for note in job.notes:
        print(f"Note: {note}")
    left_out = sum(map(len, job.left_out.values()))
    listed = f" Its comments list the settings that are left out: {left_out}." if left_out else ""
    print(f"Wrote {path}.{listed} Check it with `pretrain-engine plan {path}`.")
