"""Trains a byte-level BPE tokenizer, and saves it as a folder that transformers loads."""

import json
from collections.abc import Iterable
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from pretrain_engine.config.errors import ConfigError
from pretrain_engine.runtime.files import replace_text, why_unwritable

END_OF_TEXT = "<|endoftext|>"
_SMALLEST = 257  # every byte, and the end token


def train_tokenizer(texts: Iterable[str], vocab_size: int, folder: Path, *, overwrite: bool = False) -> int:
    """Returns the vocabulary's size, which is smaller than asked where the text has too few pairs."""
    if vocab_size < _SMALLEST:
        raise ConfigError(f"--vocab-size {vocab_size} cannot hold every byte. Use at least {_SMALLEST}.")
    if reason := why_unwritable(folder):
        raise ConfigError(f"--output {folder} cannot be written: {reason}. Choose another folder.")
    if any((folder / name).exists() for name in ("tokenizer.json", "tokenizer_config.json")) and not overwrite:
        raise ConfigError(f"{folder} already holds a tokenizer. Choose another --output, or pass --overwrite.")

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=[END_OF_TEXT],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)

    folder.mkdir(parents=True, exist_ok=True)
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": END_OF_TEXT,
        "eos_token": END_OF_TEXT,
    }
    replace_text(folder / "tokenizer_config.json", json.dumps(config, indent=2) + "\n")
    replace_text(folder / "tokenizer.json", tokenizer.to_str())
    return int(tokenizer.get_vocab_size())
