from typing import Annotated

import typer


def generate(
    checkpoint: Annotated[
        str, typer.Argument(help="A save folder, an iter_* folder, a Hugging Face folder or a hub id.")
    ],
    prompt: Annotated[str, typer.Option(help="The text to continue.")],
    max_new_tokens: Annotated[int, typer.Option(min=1, help="Stops earlier at the end of the context.")] = 100,
    temperature: Annotated[float, typer.Option(min=0, help="0 takes the likeliest token each time.")] = 0.8,
    top_p: Annotated[float, typer.Option(min=0, max=1, help="Sample from this much of the probability.")] = 0.95,
    seed: Annotated[int, typer.Option(min=0, max=2**63, help="The same seed gives the same text.")] = 0,
) -> None:
    """Sample text from a model."""
    from pretrain_engine.hf import generate as generation

    print(
        generation.generate(
            checkpoint, prompt, max_new_tokens=max_new_tokens, temperature=temperature, top_p=top_p, seed=seed
        )
    )
