import json
from dataclasses import asdict
from typing import Annotated

import typer

from pretrain_engine.cli.options import AsJson, RecipeAndKeywords
from pretrain_engine.config.recipes import Recipe
from pretrain_engine.config.registry import USUAL_KIND
from pretrain_engine.config.stages import RUN_LENGTHS
from pretrain_engine.pretrain import engine_of

_FOR_A_LOOK = {"micro_batch_size": 1, "global_batch_size": 1024, "train_iters": 1000}


def plan(
    arguments: RecipeAndKeywords = None,
    devices: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="In all. Unset means those of the `launch` section.")
    ] = None,
    device: Annotated[
        str, typer.Option(metavar="CARD", help="a100, a100-40, h100, h200, b200, b300, cpu, or a card's GiB.")
    ] = "h100",
    as_json: AsJson = False,
) -> None:
    """Check a run, size it, and list the layouts that fit. Needs no GPU."""
    recipe = Recipe.of(arguments or [])
    assumed = {}
    if (
        not recipe.is_a_file
        and recipe.keywords.get("engine") in (None, USUAL_KIND)
        and recipe.keywords.keys() & {"preset", "pretrained_checkpoint"}
    ):
        usual = _FOR_A_LOOK | {"global_batch_size": _batch_for(devices, recipe.keywords.get("micro_batch_size"))}
        assumed = {name: value for name, value in usual.items() if name not in recipe.keywords}
        if recipe.keywords.keys() & {*RUN_LENGTHS, "stages"}:
            assumed.pop("train_iters", None)
        if "step_batch_size_schedule" in recipe.keywords:
            assumed.pop("global_batch_size", None)
        recipe.override(assumed)
    planned = engine_of(recipe).plan(devices, device)
    if assumed:
        spelt = " ".join(f"{name}={value}" for name, value in assumed.items())
        planned.warnings.insert(0, f"This assumes {spelt}. To train, you must give your own.")
    print(json.dumps(asdict(planned), indent=2) if as_json else planned)


def _batch_for(devices: int | None, micro_batch_size: object) -> int:
    """The usual one, or the next that any layout can share."""
    each = (devices or 1) * (micro_batch_size if isinstance(micro_batch_size, int) and micro_batch_size > 0 else 1)
    return -(-_FOR_A_LOOK["global_batch_size"] // each) * each
