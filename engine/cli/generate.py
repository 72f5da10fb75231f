import json
import sys
from contextlib import suppress
from typing import Annotated, Any

import typer

from pretrain_engine.config.errors import ConfigError, Problem


def generate(
    checkpoint: Annotated[
        str, typer.Argument(help="A save folder, an iter_* folder, a Hugging Face folder or a hub id.")
    ],
    prompt: Annotated[str | None, typer.Option(help="The text to continue, or with --chat the user's turn.")] = None,
    chat: Annotated[
        bool, typer.Option("--chat", help="Answer by the chat template. Without --prompt, each line of the input.")
    ] = False,
    system: Annotated[str | None, typer.Option(help="With --chat, the system's turn.")] = None,
    chat_template_kwargs: Annotated[
        str | None, typer.Option(metavar="JSON", help="With --chat, the template's options and `tools`.")
    ] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="Stops earlier at the end of the context.")] = 100,
    temperature: Annotated[float, typer.Option(min=0, help="0 takes the likeliest token each time.")] = 0.8,
    top_p: Annotated[float, typer.Option(min=0, max=1, help="Sample from this much of the probability.")] = 0.95,
    seed: Annotated[int, typer.Option(min=0, max=2**63, help="The same seed gives the same text.")] = 0,
) -> None:
    """Sample text from a model, or chat with it."""
    if not chat and (system is not None or chat_template_kwargs is not None):
        raise ConfigError(Problem("--system and --chat-template-kwargs are for a conversation.", "Add --chat."))
    if not chat and prompt is None:
        raise ConfigError(Problem("There is no text to continue.", "Give --prompt, or --chat."))
    options = _template_options(chat_template_kwargs or "{}")

    from pretrain_engine.hf import generate as generation

    choices: dict[str, Any] = {
        "max_new_tokens": max_new_tokens,
        "temperature": temperature,
        "top_p": top_p,
        "seed": seed,
    }
    if not chat:
        print(generation.generate(checkpoint, prompt or "", **choices))
        return
    questions = (line.strip() for line in sys.stdin if line.strip()) if prompt is None else [prompt]
    for answer in generation.chat(checkpoint, questions, generation.Sampling(**choices), system, options):
        print(answer, flush=True)


def _template_options(text: str) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        options = json.loads(text)
        if isinstance(options, dict):
            return options
    cause = f"--chat-template-kwargs {text[:60]} is not a JSON object."
    raise ConfigError(Problem(cause, """Write it as in '{"enable_thinking": false}'."""))
