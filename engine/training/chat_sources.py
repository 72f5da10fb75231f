"""Whether a run has conversations among its data, which the model must know before it is built, and if they fit it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from statistics import fmean
from typing import Any

import numpy as np

from pretrain_engine.config import data_paths
from pretrain_engine.config.errors import ConfigError, Problem
from pretrain_engine.config.keywords import Settings
from pretrain_engine.config.text_method import FIRST_TEXT_METHOD
from pretrain_engine.data.chat.packing import Conversations, Packs
from pretrain_engine.data.chat.template import ChatTemplate
from pretrain_engine.data.locating import locate
from pretrain_engine.data.preparing.losses import too_much
from pretrain_engine.data.samples import TrainingSamples
from pretrain_engine.data.sources import token_files_of
from pretrain_engine.data.text.corpus import Corpus
from pretrain_engine.data.token_files import has_a_mask, read_description
from pretrain_engine.data.token_ranges import Share
from pretrain_engine.data.tokenizer import Tokenizer
from pretrain_engine.runtime.provider_context import provider_context


def sources_named(s: Settings) -> list[str]:
    names = [name for name, _ in data_paths.weighted_prefixes(s.data_path)] if s.data_path else []
    for kind in ("valid", "test"):
        names += data_paths.named_prefixes(kind, s.value(f"{kind}_data_path")).values()
    return names


def any_is_chat(names: Iterable[str], prepared: Callable[[str], str] | None) -> bool:
    """A source's own mistakes show when it is opened. Only `prepared` can tell of a hub's dataset without a network."""
    for name in dict.fromkeys(names):
        if name.startswith("hf:"):
            if prepared and has_a_mask(prepared(name)):
                return True
            continue
        with suppress(ConfigError):
            located = locate(name)
            if located.kind == "tokens" and has_a_mask(located.paths[0]):
                return True
            if located.kind == "text" and Corpus.find([name]).holds_conversations():
                return True
    return False


def chat_problems(s: Settings) -> Iterator[Problem]:
    if s.has_chat and s.layer_graphs:
        cause = "A CUDA graph would keep one batch's conversations for all, and the data has a chat source."
        yield Problem(cause, "Remove cuda_graph_impl, or use 'full_iteration'.", keywords=["cuda_graph_impl"])


def predicted_share(train: Any, *, counts_padding: bool) -> float:
    """Of the tokens of a blend's samples."""
    if not isinstance(train, TrainingSamples):
        return 1.0
    shares = [each.shares_of_positions if isinstance(each, Packs) else (1.0, 1.0) for each in train.ranges]
    predicted, filled = (fmean(of_sources, train.blend.shares) for of_sources in zip(*shares, strict=True))
    return predicted if counts_padding else predicted / filled


def later_chat_problems(s: Settings, prepared: Callable[[str], str]) -> Iterator[Problem]:
    """Of a stage to come."""
    has_chat = any_is_chat(sources_named(s), None if s.own_data else prepared)
    return chat_problems(replace(s, has_chat=has_chat))


def unfit_sources(shares: Iterable[Share], s: Settings, tokenizer: Tokenizer | None) -> Iterator[Problem]:
    """Conversations that the run would lose many of, or would train in another format than it exports."""
    for source in _chat_sources(shares):
        too_long = int((source.lengths > s.seq_length + 1).sum())
        if too_long > s.max_left_out * len(source.lengths):
            fitting = int(np.sort(source.lengths)[-1 - int(s.max_left_out * len(source.lengths))]) - 1
            cause = _too_long(source, s.seq_length)
            yield too_much(cause, f"Use a seq_length of {fitting:,} or more, shorten them", s.max_left_out)
        if tokenizer and _has_another_template(source, tokenizer):
            yield Problem(
                f"{source.name} was prepared with another chat template than the run's, which the export will have.",
                "Give the run that chat_template, or prepare the data again.",
            )


def problems_of_a_runs_sources(shares: list[Share], s: Settings, tokenizer: Tokenizer | None) -> Iterator[Problem]:
    context = provider_context()
    if context.text_method == FIRST_TEXT_METHOD:  # the run goes on as it began
        return
    yield from unfit_sources(shares, s, tokenizer)
    if context.expects_start_tokens:
        yield from _sources_without_start_tokens(shares)


def _sources_without_start_tokens(shares: Iterable[Share]) -> Iterator[Problem]:
    for source in dict.fromkeys(share.stream for share in shares):
        for described in _descriptions(source):
            has_a_template = described.get("chat", {}).get("template")
            may_spell_them = described.get("parses_special_tokens") or described.get("declines_bos")
            if described.get("bos") is False and not has_a_template and not may_spell_them:
                yield Problem(
                    f"{source.name} was prepared without start tokens, and this model's prompts begin with one.",
                    "Prepare it again with --bos, or with --no-bos if that is meant.",
                )
                break


def has_start_tokens(shares: Iterable[Share]) -> bool:
    return any(described.get("bos") for share in shares for described in _descriptions(share.stream))


def lack_start_tokens(shares: Iterable[Share]) -> bool:
    """Whether that is known. Megatron's own token files do not say, and a template or a text may spell the token."""
    found = [described for share in shares for described in _descriptions(share.stream)]
    for described in found:
        may_spell_them = described.get("chat", {}).get("template") or described.get("parses_special_tokens")
        if described.get("bos") is not False or may_spell_them:
            return False
    return bool(found)


def chat_warnings(shares: Iterable[Share], tokenizer: Tokenizer | None) -> Iterator[str]:
    """Of what `unfit_sources` lets pass."""
    packs = {each.stream: each.seq_length for each in shares if isinstance(each, Packs)}
    for source, seq_length in packs.items():
        if source.lengths.max() > seq_length + 1:
            yield f"{_too_long(source, seq_length)}, and are left out. The longest has {source.lengths.max():,} tokens."
        if tokenizer and _has_another_template(source, tokenizer):
            yield f"{source.name} was prepared with another chat template than the run's. The run goes on as it began."


def _chat_sources(shares: Iterable[Share]) -> list[Conversations]:
    return list(dict.fromkeys(each.stream for each in shares if isinstance(each, Packs)))


def _descriptions(source: Any) -> Iterator[dict[str, Any]]:
    return (read_description(file.name) or {} for file in token_files_of(source))


def _too_long(source: Conversations, seq_length: int) -> str:
    lengths = source.lengths[source.lengths > seq_length + 1]
    return (
        f"{len(lengths):,} of the {len(source.lengths):,} conversations of {source.name}, with "
        f"{lengths.sum() / source.lengths.sum():.0%} of its tokens, are too long for seq_length={seq_length}"
    )


def _has_another_template(source: Conversations, tokenizer: Tokenizer) -> bool:
    template = ChatTemplate.of(tokenizer.backend)
    digests = {each.get("chat", {}).get("template") for each in _descriptions(source)}
    return bool(digests - {None, template and template.digest})
