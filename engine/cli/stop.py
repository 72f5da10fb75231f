from typing import Annotated

import typer

from pretrain_engine.cli.options import Save
from pretrain_engine.cli.status import status
from pretrain_engine.config.errors import ConfigError, Problem
from pretrain_engine.launch.handle import RunHandle
from pretrain_engine.serving.endpoint import Endpoint


def stop(
    save: Save,
    force: Annotated[bool, typer.Option("--force", help="Kill it, and lose the steps since its checkpoint.")] = False,
    is_an_endpoint: Annotated[bool, typer.Option("--endpoint", help="SAVE is the --name of a `serve`.")] = False,
) -> None:
    """Have a run finish its step, save and end, and wait for that."""
    if is_an_endpoint:
        endpoint = Endpoint.find(str(save))
        if endpoint is None:
            raise ConfigError(Problem(f"No endpoint called {save} runs on this machine.", "Check the name."))
        endpoint.stop()
        print(f"Stopped {save}.")
        return
    RunHandle(save).stop(force=force)
    status(save)
