from pathlib import Path
from typing import Annotated

import typer

from pretrain_engine.cli.options import Inputs, Overwrite, SkipBad, SplitAt, TextKey, find_corpus


def tokenizer(
    inputs: Inputs,
    vocab_size: Annotated[int, typer.Option(help="Tokens in the vocabulary.")],
    output: Annotated[Path, typer.Option(metavar="DIR", help="The folder to write.")],
    text_key: TextKey = "text",
    split_at: SplitAt = None,
    skip_bad: SkipBad = False,
    overwrite: Overwrite = False,
) -> None:
    """Train a byte-level BPE tokenizer."""
    from pretrain_engine.data.bpe import train_tokenizer

    corpus = find_corpus(inputs, text_key, split_at, skip_bad)
    size = train_tokenizer(corpus, vocab_size, output, overwrite=overwrite)
    short = ""
    if size < vocab_size:
        short = f" The text has too few pairs for {vocab_size:,}."
    print(f"Wrote a tokenizer of {size:,} tokens to {output}.{short}")
    for remark in corpus.counts.remarks():
        print(remark)
