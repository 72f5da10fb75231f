import signal
import time
from contextlib import ExitStack, suppress
from typing import Annotated

import typer

from pretrain_engine.serving.endpoint import Endpoint


def serve(
    checkpoint: Annotated[str, typer.Argument(help="A save or iter_* folder, a Hugging Face folder or a hub id.")],
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 is any free one.")] = 8000,
    host: Annotated[str, typer.Option(help="Any but loopback needs an API key.")] = "127.0.0.1",
    api_key: Annotated[
        str | None, typer.Option(metavar="KEY", help="PRETRAIN_ENGINE_API_KEY gives it unseen by `ps`.")
    ] = None,
    allow_no_api_key: Annotated[bool, typer.Option("--allow-no-api-key", help="Let anyone use it.")] = False,
    server: Annotated[
        str | None, typer.Option(metavar="NAME", help="vllm, sglang or transformers. Unset, the first that can run.")
    ] = None,
    devices: Annotated[int, typer.Option(min=1, help="GPUs to split the model over, for vLLM and SGLang.")] = 1,
    name: Annotated[
        str | None, typer.Option("--name", metavar="NAME", help="Leave it running, for `stop --endpoint NAME`.")
    ] = None,
    replace: Annotated[bool, typer.Option("--replace", help="Stop the one of that name first.")] = False,
) -> None:
    """Start an OpenAI-compatible server, until Ctrl-C."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        endpoint = Endpoint.launch(
            checkpoint,
            host=host,
            port=port,
            api_key=api_key,
            allow_no_api_key=allow_no_api_key,
            server=server,
            devices=devices,
            show_log=True,
            name=name,
            replace=replace,
        )
        stack.enter_context(endpoint)
        endpoint.wait_until_ready(float("inf"))
        lines = [f"Serving {endpoint.model!r} at {endpoint.url}/v1, with {endpoint.server}."]
        if not endpoint.has_chat_template:
            lines.append("It is a base model: it has no chat template. Use /v1/completions, not /v1/chat/completions.")
        print(*lines, sep="\n", flush=True)
        if name:
            stack.pop_all()
            print(f"It goes on running. `pretrain-engine stop --endpoint {name}` ends it.")
            return
        while True:
            time.sleep(0.5)
            endpoint._require_a_server()
