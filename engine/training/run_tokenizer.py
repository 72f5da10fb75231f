"""The run's tokenizer: the one that the keywords name, or the checkpoint's copy of it."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pretrain_engine.checkpoints.source import CheckpointSource
from pretrain_engine.config.errors import Problem, raise_if_any
from pretrain_engine.config.keywords import Settings
from pretrain_engine.data.tokenizer import (
    WITH_A_VOCAB_FILE,
    Tokenizer,
    chat_template_named,
    load_tokenizer,
    load_vocabulary_files,
)
from pretrain_engine.training.resolving import InheritedConfig


def tokenizer_of(settings: Settings, inherited: InheritedConfig) -> Tokenizer | None:
    flags = settings.flags
    if settings.tokenizer_type in WITH_A_VOCAB_FILE and flags.get("vocab_file"):
        if "vocab_file" in settings.inherited and inherited.tokenizer_copy:
            tokenizer = load_tokenizer(inherited.tokenizer_copy)
        else:
            tokenizer = load_vocabulary_files(settings.tokenizer_type, flags["vocab_file"], flags.get("merge_file"))
    elif settings.tokenizer_type == "HuggingFaceTokenizer" and settings.tokenizer_model:
        if inherited.has_copy_for(settings):
            name = str(inherited.tokenizer_copy)
        else:
            name = settings.tokenizer_model
        tokenizer = load_tokenizer(name, trust_remote_code=flags.get("trust_remote_code", False))
        if settings.timeline.past.is_own and inherited.tokenizer_copy not in (None, name):
            tokenizer = _as_the_run_began(tokenizer, load_tokenizer(str(inherited.tokenizer_copy)))
    else:
        return None
    template = flags.get("chat_template")
    if template is not None and tokenizer.name == inherited.tokenizer_copy:
        is_in_the_copy = template == inherited.tokenizer_keywords.get("chat_template")  # its file may be gone
        may_be_edited = not settings.timeline.past.is_own and os.path.isfile(os.path.expanduser(template))
        template = None if is_in_the_copy and not may_be_edited else template
    template = template and chat_template_named(template)
    tokenizer = tokenizer.extended(flags.get("special_tokens", [])).with_chat_format(settings.added_tokens, template)
    raise_if_any(needs_for_an_end_token(settings, tokenizer))
    return tokenizer


def _as_the_run_began(named: Tokenizer, saved: Tokenizer) -> Tokenizer:
    """A run keeps the rules by which it has split its text. Another vocabulary is refused with the checkpoint."""
    if saved.extends(named.identity) and not saved.splits_text_as(named):
        return saved
    return named


def identity_beside(source: CheckpointSource, tokenizer: Tokenizer | None) -> dict[str, Any] | None:
    """The tokenizer's, to compare with the checkpoint's. Early checkpoints record theirs without `special_tokens`."""
    saved = source.saved
    if tokenizer is None:
        return None
    adds_tokens = source.keyword == "pretrained_checkpoint" and tokenizer.first_added
    may_be_longer = adds_tokens or (saved and saved.keywords.get("special_tokens"))
    if saved and saved.tokenizer and may_be_longer and tokenizer.extends(saved.tokenizer):
        return saved.tokenizer
    return tokenizer.identity


@contextmanager
def tokenizer_folder(tokenizer: Tokenizer | None) -> Iterator[str | None]:
    """What Megatron can load it by: only a folder or a hub id."""
    if tokenizer is None or tokenizer.loads_by_name:
        yield tokenizer.name if tokenizer else None
        return
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.backend.save_pretrained(folder)
        yield folder


def needs_for_an_end_token(settings: Settings, tokenizer: Tokenizer) -> Iterator[Problem]:
    for name in ("reset_attention_mask", "reset_position_ids", "eod_mask_loss"):
        if getattr(settings, name) and tokenizer.identity["eod"] is None:
            yield Problem(
                f"{name}=True needs an end-of-text token, and {tokenizer.name} has none.",
                "Use a tokenizer with one.",
                keywords=[name],
            )
