"""Options that several commands share."""

from typing import Annotated

import typer

from pretrain_engine.data.readers import Corpus

Inputs = Annotated[list[str], typer.Argument(metavar="INPUT...", help="Files (.txt, .raw, .jsonl), folders or globs.")]
TextKey = Annotated[str, typer.Option(help="The key that holds the text in JSONL.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace what an earlier call wrote.")]


def find_corpus(inputs: list[str], text_key: str) -> Corpus:
    corpus = Corpus.find(inputs, text_key)
    if others := corpus.passed_over:
        print(f"Warning: {len(others)} files of other formats are left out, such as {others[0]}.")
    return corpus
