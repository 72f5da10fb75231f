from typing import Annotated

import typer

from pretrain_engine.cli.options import Save
from pretrain_engine.cli.status import status
from pretrain_engine.launch.handle import RunHandle


def stop(
    save: Save,
    force: Annotated[bool, typer.Option("--force", help="Kill it, and lose the steps since its checkpoint.")] = False,
) -> None:
    """Have a run finish its step, save and end, and wait for that."""
    RunHandle(save).stop(force=force)
    status(save)
