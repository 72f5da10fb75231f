"""Text to token data."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import tokenizers

from pretrain_engine.config.errors import ConfigError
from pretrain_engine.data.readers import Corpus
from pretrain_engine.data.token_files import SUFFIXES, TokenWriter, read_description
from pretrain_engine.data.tokenizer import Tokenizer
from pretrain_engine.runtime.files import why_unwritable

_BATCH_CHARACTERS = 2**22  # enough to keep every core of the tokenizer busy


def check_output(prefix: str, overwrite: bool) -> None:
    if prefix.endswith("/") or Path(prefix).name in ("", ".."):
        raise ConfigError(f"--output {prefix} is a folder. Add a name for the files, as in {Path(prefix, 'corpus')}.")
    if reason := why_unwritable(Path(prefix).parent):
        raise ConfigError(f"--output {prefix} cannot be written: {reason}. Choose another place.")
    if Path(prefix + ".json").exists() and read_description(prefix) is None:
        raise ConfigError(f"{prefix}.json is a file of yours, and would be replaced. Choose another --output.")
    if not overwrite and all(Path(prefix + suffix).exists() for suffix in SUFFIXES[1:]):
        raise ConfigError(f"{prefix}.bin already exists. Choose another --output, or pass --overwrite.")


def prepare(
    corpus: Corpus, tokenizer: Tokenizer, prefix: str, on_progress: Callable[[int], None] = lambda _: None
) -> dict[str, Any]:
    """Writes each document's ids and one end-of-document token. Returns the content of `PREFIX.json`."""
    eod = tokenizer.identity["eod"]
    if eod is None:
        raise ConfigError(
            f"The tokenizer {tokenizer.name} has no end-of-text token to end documents with. "
            "Set `eos_token` in a tokenizer_config.json beside it."
        )
    encoder = _plain_encoder(tokenizer)
    with TokenWriter(prefix, tokenizer.identity["vocab_size"]) as writer:
        for texts in _batches(corpus):
            for encoding in encoder.encode_batch_fast(texts, add_special_tokens=False):
                writer.add([*encoding.ids, eod])
                on_progress(len(encoding) + 1)
        return writer.finish({"tokenizer": tokenizer.identity, "bos": False, "empty_documents": corpus.empty})


def _plain_encoder(tokenizer: Tokenizer) -> Any:
    """A copy that never cuts or pads, and reads text that spells a special token as text."""
    if not hasattr(tokenizer.backend, "backend_tokenizer"):
        raise ConfigError(f"The tokenizer {tokenizer.name} has no tokenizer.json form. Use one that has.")
    encoder = tokenizers.Tokenizer.from_str(tokenizer.backend.backend_tokenizer.to_str())
    encoder.no_truncation()
    encoder.no_padding()
    encoder.encode_special_tokens = True
    return encoder


def _batches(texts: Iterable[str]) -> Iterator[list[str]]:
    batch: list[str] = []
    size = 0
    for text in texts:
        batch.append(text)
        size += len(text)
        if size >= _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    yield batch
