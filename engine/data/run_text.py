"""Prepares the text that a run names as its data, with the run's tokenizer."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Self

from pretrain_engine.config.errors import ConfigError, Problem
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
        )

    @cached_property
    def _load(self) -> Callable[[str], Tokenizer]:
        return cache(partial(load_tokenizer, trust_remote_code=self.trust_remote_code))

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
            return text_cache.prepared(text, self._load(self.source), folder, trims=self.trims)

        # `given` is a hub id. The checkpoint's copy may be converted or extended, so it is the last resort.
        label = f"{self.given} {self.fingerprint}"
        prefix = None
        if self.source != self.given:
            prefix = text_cache.remembered(text, label, folder, trims=self.trims)
        if prefix:
            return prefix
        try:
            tokenizer = self._load(self.given)
        except ConfigError:
            tokenizer = self._load(self.source)
        prefix = text_cache.prepared(text, tokenizer, folder, trims=self.trims)
        text_cache.remember(text, label, folder, prefix, trims=self.trims)
        return prefix
