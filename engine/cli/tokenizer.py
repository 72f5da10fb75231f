from pathlib import Path
from typing import Annotated

import typer

from pretrain_engine.cli.options import Inputs, Overwrite, TextKey, find_corpus


def tokenizer(
    inputs: Inputs,
    vocab_size: Annotated[int, typer.Option(help="Tokens in the vocabulary.")],
    output: Annotated[Path, typer.Option(metavar="DIR", help="The folder to write.")],
    text_key: TextKey = "text",
    overwrite: Overwrite = False,
) -> None:
    """Train a byte-level BPE tokenizer."""
    from pretrain_engine.data.bpe import train_tokenizer

    size = train_tokenizer(find_corpus(inputs, text_key), vocab_size, output, overwrite=overwrite)
    short = f" The text has too few pairs for {vocab_size:,}." if size < vocab_size else ""
    print(f"Wrote a tokenizer of {size:,} tokens to {output}.{short}")
