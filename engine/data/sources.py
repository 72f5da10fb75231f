"""Opens the data that keywords name, and cuts it into training and held-out stretches."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from pretrain_engine.config import data_paths
from pretrain_engine.config.errors import ConfigError, collect_into, raise_if_any
from pretrain_engine.data.samples import Stretch
from pretrain_engine.data.streams import FileStream, Stream


@dataclass
class Sources:
    train: list[tuple[Stretch, float | None]] = field(default_factory=list)  # with their weights
    valid: dict[str, list[Stretch]] = field(default_factory=dict)
    test: dict[str, list[Stretch]] = field(default_factory=dict)


def open_sources(
    blend: list[tuple[str, float | None]],
    split: Any,
    valid: dict[str, str],
    test: dict[str, str],
    seq_length: int,
    open_stream: Callable[[str], Stream] = FileStream,
) -> Sources:
    """Raises one ConfigError for all that is damaged or too small."""
    sources = Sources()
    problems: list[str] = []
    for prefix, weight in blend:
        with collect_into(problems):
            parts = _split(open_stream(prefix), split, seq_length)
            sources.train.append((parts.pop("train"), weight))
            for kind, stretch in parts.items():
                getattr(sources, kind).setdefault(kind, []).append(stretch)
    for sets, prefixes in ((sources.valid, valid), (sources.test, test)):
        for name, prefix in prefixes.items():
            with collect_into(problems):
                stream = open_stream(prefix)
                if stream.tokens < 2:
                    raise ConfigError(f"{prefix} has no token to predict. Use more held-out data.")
                sets[name] = [Stretch(stream, 0, stream.tokens)]
    raise_if_any(problems)
    return sources


def _split(stream: Stream, split: Any, seq_length: int) -> dict[str, Stretch]:
    """By tokens, not by documents, so that one long text can be split too."""
    shares = data_paths.split_shares(split)
    cuts = [round(stream.tokens * sum(shares[:count])) for count in range(4)]
    parts = {
        kind: Stretch(stream, cuts[place], cuts[place + 1])
        for place, kind in enumerate(("train", "valid", "test"))
        if shares[place]
    }
    needed = f"One sample needs seq_length + 1 = {seq_length + 1}."
    if stream.tokens <= seq_length:
        raise ConfigError(f"{stream.name} has only {stream.tokens:,} tokens. {needed} Use more data.")
    raise_if_any(
        f"split={split!r} leaves the {kind} part of {stream.name} {part.tokens:,} of its {stream.tokens:,} tokens. "
        f"{needed} Give it a larger share, or use more data."
        for kind, part in parts.items()
        if part.tokens <= seq_length
    )
    return parts
