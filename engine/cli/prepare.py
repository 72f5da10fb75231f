from typing import Annotated

import typer

from pretrain_engine.cli.options import Inputs, Overwrite, TextKey, find_corpus


def prepare(
    inputs: Inputs,
    tokenizer: Annotated[str, typer.Option(help="A hub id, a folder or a tokenizer.json.")],
    output: Annotated[str, typer.Option(metavar="PREFIX", help="Writes PREFIX.bin, PREFIX.idx and PREFIX.json.")],
    text_key: TextKey = "text",
    overwrite: Overwrite = False,
) -> None:
    """Turn text into token data for training."""
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    from pretrain_engine.data import prepare as preparation
    from pretrain_engine.data.tokenizer import load_tokenizer

    prefix = output.removesuffix(".bin").removesuffix(".idx")
    corpus = find_corpus(inputs, text_key)
    preparation.check_output(prefix, overwrite)
    loaded = load_tokenizer(tokenizer)
    columns = (SpinnerColumn(), TextColumn("{task.completed:,.0f} tokens"), TimeElapsedColumn())
    with Progress(*columns, transient=True, disable=not Console().is_interactive) as progress:
        task = progress.add_task("", total=None)
        written = preparation.prepare(corpus, loaded, prefix, lambda tokens: progress.advance(task, tokens))
    empty = f" Skipped {corpus.empty:,} without text." if corpus.empty else ""
    print(f"Wrote {written['tokens']:,} tokens of {written['documents']:,} documents to {prefix}.bin.{empty}")
