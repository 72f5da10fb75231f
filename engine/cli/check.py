import json
from dataclasses import asdict
from typing import Annotated

import typer

from pretrain_engine.cli.options import AsJson, RecipeAndKeywords
from pretrain_engine.config.recipes import Recipe
from pretrain_engine.pretrain import engine_of


def check(
    nproc: Annotated[int, typer.Option(min=1, help="The layout's processes, which start on this machine.")],
    arguments: RecipeAndKeywords = None,
    as_json: AsJson = False,
) -> None:
    """Hold a layout against one process for a few steps. Exit status 1 if they differ."""
    result = engine_of(Recipe.of(arguments or [])).check(nproc)
    print(json.dumps(asdict(result), indent=2) if as_json else result)
    raise typer.Exit(0 if result.ok else 1)
