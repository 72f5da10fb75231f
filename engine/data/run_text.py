"""Prepares the text that a run names as its data, with the run's tokenizer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Self

from pretrain_engine.config.errors import ConfigError, Problem
from pretrain_engine.config.text_method import FIRST_TEXT_METHOD
from pretrain_engine.data import text_cache
from pretrain_engine.data.tokenizer import Tokenizer, load_tokenizer
from pretrain_engine.runtime.provider_context import ProviderContext


@dataclass(frozen=True)
class RunText:
    tokenizer_type: str
    given: str  # `tokenizer_model`
    source: str  # what the run has loaded, which at a resume may be the checkpoint's copy
    fingerprint: str | None
    cache: str | None
    trims: bool
    trust_remote_code: bool
    special_tokens: Sequence[str] = ()
    added_tokens: Sequence[str] = ()
    chat_template: str | None = None  # the run's, if a keyword gives it
    # The defaults are for what the first release recorded of a run.
    method: int = FIRST_TEXT_METHOD
    bos: bool = False
    max_left_out: float = 1.0

    @classmethod
    def of(cls, context: ProviderContext) -> Self:
        s = context.settings
        return cls(
            tokenizer_type=s.tokenizer_type,
            given=str(s.tokenizer_model),
            source=str(context.tokenizer_name),
            fingerprint=context.tokenizer_fingerprint,
            cache=s.data_cache_path,
            trims=context.trims_text,
            trust_remote_code=s.flags.get("trust_remote_code", False),
            special_tokens=s.flags.get("special_tokens", ()),
            added_tokens=s.added_tokens,
            chat_template=context.chat_template,
            method=context.text_method,
            bos=context.expects_start_tokens and context.text_method != FIRST_TEXT_METHOD,
            max_left_out=s.max_left_out,
        )

    @cached_property
    def _load(self) -> Callable[[str], Tokenizer]:
        return cache(partial(load_tokenizer, trust_remote_code=self.trust_remote_code))

    def _with_added_tokens(self, name: str) -> Tokenizer:
        """Plain text knows nothing of `special_tokens`, and runs depend on its ids staying as they are."""
        return self._for_chat_of(name) if self.added_tokens else self._load(name)

    @cached_property
    def _for_chat_of(self) -> Callable[[str], Tokenizer]:
        def extended(name: str) -> Tokenizer:
            tokenizer = self._load(name).extended(list(self.special_tokens))
            return tokenizer.with_chat_format(list(self.added_tokens), self.chat_template)

        return cache(extended)

    def prepared(self, text: str) -> str:
        """The prefix of its tokens."""
        if self.tokenizer_type != "HuggingFaceTokenizer":
            raise ConfigError(
                Problem(
                    f"{text} is text, which tokenizer_type={self.tokenizer_type!r} cannot prepare.",
                    "Remove tokenizer_type, and give the tokenizer's file or folder as tokenizer_model.",
                    keywords=["tokenizer_type"],
                )
            )
        folder = text_cache.cache_folder(self.cache)
        if Path(self.given).expanduser().exists():
            return self._in_the_cache(text, self._with_added_tokens(self.source))

        # `given` is a hub id. The checkpoint's copy may be converted or extended, so it is the last resort.
        label = f"{self.given} {self.fingerprint}"
        if self.chat_template:
            label += f" {self.chat_template}"
        if self.method != FIRST_TEXT_METHOD:
            label += f" {self.method} {self.bos} {self.max_left_out}"
        prefix = None
        if self.source != self.given:
            prefix = text_cache.remembered(text, label, folder, trims=self.trims)
        if prefix:
            return prefix
        try:
            tokenizer = self._with_added_tokens(self.given)
        except ConfigError:
            tokenizer = self._with_added_tokens(self.source)
        prefix = self._in_the_cache(text, tokenizer)
        text_cache.remember(text, label, folder, prefix, trims=self.trims)
        return prefix

    def _in_the_cache(self, text: str, tokenizer: Tokenizer) -> str:
        folder = text_cache.cache_folder(self.cache)
        return text_cache.prepared(
            text,
            tokenizer,
            folder,
            trims=self.trims,
            for_chat=self._for_chat_of(self.source),
            method=self.method,
            bos=self.bos,
            max_left_out=self.max_left_out,
        )
