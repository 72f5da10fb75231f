import shlex
from typing import Annotated

import typer

from pretrain_engine.cli.options import RecipeAndKeywords
from pretrain_engine.config.recipes import Recipe
from pretrain_engine.launch.job import Job
from pretrain_engine.pretrain import engine_of, launch_of


def launch(
    arguments: RecipeAndKeywords = None,
    slurm: Annotated[bool, typer.Option("--slurm", help="Submit it with sbatch.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the script, and start nothing.")] = False,
) -> None:
    """Start a run in the background, here or through Slurm. It resumes from `save`."""
    planned = launch_of(engine_of(Recipe.of(arguments or [])), slurm=slurm)
    if dry_run:
        print(planned.rehearse(), end="")
        return
    job = Job(planned.start().save)
    save = shlex.quote(planned.request.value("save"))
    processes = "1 process" if planned.devices == 1 else f"{planned.devices} processes"
    if slurm:
        print(f"Submitted job {job.facts()['slurm_jobs'][-1]}: {processes} on each of {planned.options.nodes} nodes.")
    else:
        print(f"Started {processes}.")
    print(f"  tail -f {shlex.quote(str(job.log))}\n  pretrain-engine status {save}\n  pretrain-engine stop {save}")
