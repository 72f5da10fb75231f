"""Checks that the run's data exists, opens, and was made with its tokenizer."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from pretrain_engine.config import data_paths
from pretrain_engine.config.data_checks import missing_data
from pretrain_engine.config.errors import Problem, collect_into
from pretrain_engine.config.keywords import Settings
from pretrain_engine.config.stages import in_stage
from pretrain_engine.data import integrity
from pretrain_engine.data.locating import locate
from pretrain_engine.data.overlaps import Overlap, overlaps
from pretrain_engine.data.run_text import RunText
from pretrain_engine.data.sources import close_files, open_source, open_sources
from pretrain_engine.data.streams import FileStream
from pretrain_engine.data.token_files import read_description
from pretrain_engine.data.token_ranges import Share
from pretrain_engine.data.tokenizer import Tokenizer
from pretrain_engine.runtime.provider_context import provider_context
from pretrain_engine.training.chat_sources import later_chat_problems, problems_of_a_runs_sources


def data_problems(settings: Settings, tokenizer: Tokenizer | None) -> Iterator[Problem]:
    if settings.mock_data:
        return
    if settings.own_data:
        yield from _parts_without_a_document(settings)
        return
    yield from missing_data(settings)

    weighted = data_paths.weighted_prefixes(settings.data_path)
    valid, test = (
        data_paths.named_prefixes(kind, getattr(settings, f"{kind}_data_path")) for kind in ("valid", "test")
    )
    ready = set()  # text is prepared only for a run without mistakes
    problems: list[Problem] = []
    for name in dict.fromkeys([*(name for name, _ in weighted), *valid.values(), *test.values()]):
        with collect_into(problems):
            if not any(data_paths.missing_source("", name)) and locate(name).kind != "text":
                ready.add(name)
                problems += source_problems(name, settings, tokenizer)
    yield from problems
    valid, test = ({label: name for label, name in sets.items() if name in ready} for sets in (valid, test))
    try:
        open_sources(
            [pair for pair in weighted if pair[0] in ready],
            settings.split,
            valid,
            test,
            settings.seq_length,
            accepts_changes=settings.allow_data_change,
        )
    finally:
        close_files()


def held_out_overlaps(stages: list[Settings]) -> list[Overlap]:
    """Text is prepared for this only where its files show no mistake."""
    found = overlaps(stages)
    return found or overlaps(stages, RunText.of(provider_context()).prepared)


def later_text_problems(stages: list[Settings], tokenizer: Tokenizer | None) -> Iterator[Problem]:
    """Prepares the text of the stages to come, so that its mistakes show on the first day."""
    for s in (each for each in stages if not each.mock_data):
        prepared = RunText.of(replace(provider_context(), settings=s)).prepared
        problems: list[Problem] = []
        with collect_into(problems):
            problems += later_chat_problems(s, prepared)
            if not s.own_data:
                problems += problems_of_a_runs_sources(_shares_of(s, prepared), s, tokenizer)
        yield from (in_stage(problem, str(s.stage)) for problem in problems)


def _shares_of(s: Settings, prepared: Callable[[str], str]) -> list[Share]:
    sources = open_sources(
        data_paths.weighted_prefixes(s.data_path),
        s.split,
        data_paths.named_prefixes("valid", s.valid_data_path),
        {},
        s.seq_length,
        partial(open_source, prepared=prepared),
        accepts_changes=s.allow_data_change,
    )
    return [*(share for share, _ in sources.train), *(share for each in sources.valid.values() for share in each)]


def _parts_without_a_document(settings: Settings) -> Iterator[Problem]:
    """A user's provider may call Megatron's builder, which splits by documents and hangs on a part that has none."""
    shares = data_paths.split_shares(settings.split)
    for prefix, _ in data_paths.weighted_prefixes(settings.data_path) if settings.data_path else ():
        if any(data_paths.missing_files("", prefix)):  # the provider may read files of another kind
            continue
        file = FileStream(prefix)
        yield from integrity.inspect([file], accepts_changes=settings.allow_data_change)
        documents = file.sequences
        cuts = [round(documents * sum(shares[:count])) for count in range(4)]
        for place, kind in enumerate(("train", "valid", "test")):
            if shares[place] and cuts[place] == cuts[place + 1]:
                yield Problem(
                    f"split={settings.split!r} leaves the {kind} part of {prefix} none of its {documents:,} documents.",
                    "Give it a larger share, or use more data.",
                    keywords=["split"],
                )


def source_problems(name: str, settings: Settings, tokenizer: Tokenizer | None) -> Iterator[Problem]:
    located = locate(name)
    for prefix in located.paths if located.kind == "tokens" else ():
        yield from _tokenizer_problems(prefix, settings, tokenizer)


def _tokenizer_problems(prefix: str, settings: Settings, tokenizer: Tokenizer | None) -> Iterator[Problem]:
    made_with = (read_description(prefix) or {}).get("tokenizer")
    if not made_with:
        return
    if tokenizer and not tokenizer.extends(made_with):
        yield Problem(
            f"{prefix} was made with the tokenizer {made_with['name']}, and tokenizer_model={tokenizer.name!r} has "
            "another vocabulary.",
            "Use that tokenizer, or prepare the data again with this one.",
            keywords=["tokenizer_model"],
        )
    elif settings.tokenizer_type == "NullTokenizer" and made_with["vocab_size"] > settings.flags["vocab_size"]:
        yield Problem(
            f"{prefix} has ids beyond vocab_size={settings.flags['vocab_size']}.",
            f"Use {made_with['vocab_size']}.",
            keywords=["vocab_size"],
        )
