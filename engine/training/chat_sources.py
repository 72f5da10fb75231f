"""Whether a run has conversations among its data, which the model must know before it is built, and their warnings."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from statistics import fmean
from typing import Any

from pretrain_engine.config import data_paths
from pretrain_engine.config.errors import ConfigError, Problem
from pretrain_engine.config.keywords import Settings
from pretrain_engine.data.chat.packing import Packs
from pretrain_engine.data.chat.template import ChatTemplate
from pretrain_engine.data.locating import locate
from pretrain_engine.data.samples import TrainingSamples
from pretrain_engine.data.text.corpus import Corpus
from pretrain_engine.data.token_files import has_a_mask, read_description
from pretrain_engine.data.token_ranges import Share
from pretrain_engine.data.tokenizer import Tokenizer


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
    if s.has_chat and s.cuda_graphs:
        cause = "A CUDA graph would keep one batch's conversations for all, and the data has a chat source."
        yield Problem(cause, "Remove cuda_graph_impl.", keywords=["cuda_graph_impl"])


def predicted_share(train: Any) -> float:
    """Of the positions of a blend's samples."""
    if not isinstance(train, TrainingSamples):
        return 1.0
    shares = (each.predicted_share if isinstance(each, Packs) else 1.0 for each in train.ranges)
    return fmean(list(shares), train.blend.shares)


def chat_warnings(shares: Iterable[Share], tokenizer: Tokenizer | None) -> Iterator[str]:
    template = ChatTemplate.of(tokenizer.backend) if tokenizer else None
    for packs in (each for each in shares if isinstance(each, Packs)):
        name = packs.stream.name
        if packs.too_long:
            yield (
                f"{packs.too_long:,} of the {len(packs.lengths):,} conversations of {name} are too long for "
                f"seq_length={packs.seq_length}, and are left out. The longest has {packs.lengths.max():,} tokens."
            )
        described = (read_description(part.name) or {} for part in packs.stream.tokens.parts)
        digests = {each.get("chat", {}).get("template") for each in described}
        if tokenizer and digests - {None, template and template.digest}:
            yield (
                f"{name} was prepared with another chat template than the run's, which the export will have. "
                "Give the run that chat_template, or prepare the data again."
            )
