"""Text that a run names as its data is prepared once, into a cache."""

import hashlib
import json
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from filelock import FileLock

from pretrain_engine.config.errors import ConfigError, Problem
from pretrain_engine.config.text_method import FIRST_TEXT_METHOD, TEXT_METHOD
from pretrain_engine.data.chat.template import ChatTemplate
from pretrain_engine.data.preparing.encoders import Definition
from pretrain_engine.data.preparing.losses import MAX_LEFT_OUT
from pretrain_engine.data.preparing.prepare import Choices, prepare
from pretrain_engine.data.preparing.progress import shown_progress
from pretrain_engine.data.text.corpus import Corpus
from pretrain_engine.data.text.reading import ReadOptions
from pretrain_engine.data.tokenizer import Tokenizer
from pretrain_engine.runtime.files import why_unwritable
from pretrain_engine.runtime.machine import cache_home
from pretrain_engine.runtime.provider_context import start_of_the_run


def cache_folder(chosen: str | None) -> Path:
    return Path(chosen).expanduser() if chosen else cache_home() / "tokens"


def _corpus_and_prefix(name: str, tokenizer: str, cache: Path, trims: bool) -> tuple[Corpus | None, str]:
    """A dataset on the hub has no corpus yet, since a cached one needs no network."""
    if name.startswith("hf:"):
        corpus = None
    else:
        corpus = Corpus.find([name], ReadOptions(trims=trims))
    parts = [[each.identity for each in corpus.inputs] if corpus else name, tokenizer]
    if trims and corpus and corpus.may_hold_plain_text:
        parts.append("trimmed")
    return corpus, str(cache / hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32])


def remember(name: str, tokenizer_label: str, cache: Path, prefix: str, *, trims: bool) -> None:
    """So that a resume finds the tokens without the tokenizer that made them, which may be on the hub."""
    with suppress(OSError):
        Path(_corpus_and_prefix(name, tokenizer_label, cache, trims)[1] + ".link").write_text(Path(prefix).name)


def remembered(name: str, tokenizer_label: str, cache: Path, *, trims: bool) -> str | None:
    with suppress(OSError, ConfigError):
        link = Path(_corpus_and_prefix(name, tokenizer_label, cache, trims)[1] + ".link")
        prefix = str(cache / link.read_text())
        if Path(prefix + ".idx").exists():
            return prefix
    return None


def prepared(
    name: str,
    tokenizer: Tokenizer,
    cache: Path,
    *,
    trims: bool = True,
    for_chat: Tokenizer | None = None,
    method: int = TEXT_METHOD,
    bos: bool = False,
    max_left_out: float = MAX_LEFT_OUT,
) -> str:
    """The prefix of the text's tokens. Of the ranks that share the cache, one prepares and the others wait.

    A run that began with the first `method` gets the tokens that it has had, as long as they are in the cache.
    """
    chat_tokenizer = for_chat or tokenizer
    choices = Choices(bos=bos or None, max_left_out=max_left_out)
    if method == FIRST_TEXT_METHOD:  # which refused no loss
        choices = Choices(parses_special=False, max_left_out=1)
    try:
        definition = repr(Definition.of(tokenizer, bos=bos))
        # Conversations also depend on the template. A cached dataset of the hub must open without a look at it.
        template = ChatTemplate.of(chat_tokenizer.backend)
        as_chat = repr((chat_tokenizer.identity["fingerprint"], template and (template.source, template.variables)))
        # The choices are in the name, so that what one run was allowed to lose is not served to a stricter one.
        details = (chat_tokenizer.adds_a_start_token, template and template.source_for_tools, choices.max_left_out)
        labels = [f"{definition} {method} {details}"]
        if method == FIRST_TEXT_METHOD:
            labels.insert(0, definition)
        for label in labels:
            corpus, prefix = _corpus_and_prefix(name, label, cache, trims)
            chat_prefix = f"{prefix}-{hashlib.sha256(as_chat.encode()).hexdigest()[:16]}"
            for candidate in (prefix, chat_prefix):
                if Path(candidate + ".idx").exists():
                    return candidate
        corpus = corpus or Corpus.find([name])
        if corpus.holds_conversations():
            prefix = chat_prefix
            tokenizer = chat_tokenizer
            # The first method wrote no start token before a prompt.
            is_a_pair_as_before = method == FIRST_TEXT_METHOD and not template
            choices = replace(choices, bos=False if is_a_pair_as_before else None)
        reason = why_unwritable(cache)
        if reason:
            raise ConfigError(
                Problem(f"The cache {cache} cannot be written: {reason}.", "Choose another with data_cache_path.")
            )
        cache.mkdir(parents=True, exist_ok=True)
        since = start_of_the_run()
        failure = Path(prefix + ".failed")
        with FileLock(prefix + ".lock"):
            # Or each rank, and each check at start-up, would read as far as the same mistake again.
            if failure.exists() and failure.stat().st_mtime > since:
                raise ConfigError(failure.read_text(encoding="utf-8"))
            if not Path(prefix + ".idx").exists():
                print(f"Preparing {name} into {cache}.", flush=True)
                try:
                    with shown_progress() as on_start:
                        outcome = prepare(corpus, tokenizer, prefix, choices, on_start)
                except ConfigError as error:
                    failure.write_text(str(error), encoding="utf-8")
                    raise
                for remark in outcome.remarks:
                    print(remark, flush=True)
        return prefix
    except ConfigError as error:
        hint = "Those are options of `pretrain-engine prepare`, whose output a run takes."
        raise ConfigError(
            *(each.with_advice(hint) if " --" in str(each) else each for each in error.details)
        ) from error
