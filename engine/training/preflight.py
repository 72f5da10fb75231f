"""The checks that need the job's processes, its files or its tokenizer. They run before Megatron starts."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any

from pretrain_engine.callbacks.base import Callback
from pretrain_engine.checkpoints import compatibility, folders
from pretrain_engine.checkpoints.lock import SaveLock, shows_here
from pretrain_engine.checkpoints.name_clashes import name_clashes
from pretrain_engine.checkpoints.source import CheckpointSource, find_source
from pretrain_engine.config import data_paths
from pretrain_engine.config.checks import NO_FIRST_WEIGHTS
from pretrain_engine.config.data_checks import missing_data
from pretrain_engine.config.errors import ConfigError, Problem, collect_into, raise_if_any
from pretrain_engine.config.idle import idle_keywords
from pretrain_engine.config.keywords import Settings
from pretrain_engine.config.layout_checks import layout_problems
from pretrain_engine.config.resolve import Request
from pretrain_engine.data.locating import locate
from pretrain_engine.data.sources import close_files, open_sources
from pretrain_engine.data.streams import FileStream
from pretrain_engine.data.token_files import read_description
from pretrain_engine.data.tokenizer import WITH_A_VOCAB_FILE, Tokenizer, load_tokenizer, load_vocabulary_files
from pretrain_engine.runtime.device import Device, device_problems, installed, with_device_defaults
from pretrain_engine.runtime.files import why_unwritable
from pretrain_engine.runtime.ranks import Ranks
from pretrain_engine.training.hooks import state_problems
from pretrain_engine.training.inherited_config import InheritedConfig, contradictions, inherited_config
from pretrain_engine.training.memory_guard import MemoryGuard


@dataclass(frozen=True)
class PreflightResult:
    """A run that has passed the checks."""

    settings: Settings  # with the defaults that follow from the device, and a log folder
    tokenizer: Tokenizer | None  # None for Megatron's other tokenizer types
    source: CheckpointSource | None
    inherited: InheritedConfig
    guard: MemoryGuard | None = None

    @property
    def tokenizer_size(self) -> int | None:
        return self.tokenizer.identity["vocab_size"] if self.tokenizer else None


def preflight(
    request: Request, callbacks: list[Callback], device: Device, ranks: Ranks, lock: SaveLock
) -> PreflightResult:
    """Raises one ConfigError, the same on every rank, with all that any rank finds."""
    save = Path(request.value("save")).expanduser() if request.value("save") else None
    tokenizer, source, inherited, source_problems_found = None, None, InheritedConfig(), list[Problem]()
    with collect_into(source_problems_found):
        found = _locked_source(request, save, ranks, lock)
        with ranks.checked_together():
            inherited = inherited_config(found, request)
        source = found
    with ranks.checked_together() as problems:
        try:
            settings = with_device_defaults(request.settings(inherited.keywords), device)
        except ConfigError as error:  # what a checkpoint that failed would have given is no further mistake
            problems += source_problems_found or error.details
    mine = settings.as_keywords()
    first_keywords = ranks.from_rank(0, mine)
    log_folder = ranks.from_rank(0, _log_folder(settings, save))

    with ranks.checked_together() as problems:
        problems += source_problems_found
        problems += [
            Problem(
                f"{name} is {mine.get(name)!r}, but {first_keywords.get(name)!r} on rank 0.",
                "Give every rank the same keywords.",
            )
            for name in mine | first_keywords
            if mine.get(name) != first_keywords.get(name)
        ]
        problems += layout_problems(settings, ranks.world_size)
        problems += device_problems(settings, device)
        resumes = source is not None and source.keyword == "save"  # then a log folder that fails is only a warning
        for name, folder in (
            ("save", save),
            ("tensorboard_dir", log_folder if ranks.is_first and not resumes else None),
        ):
            if folder and (reason := why_unwritable(folder)):
                problems.append(
                    Problem(
                        f"{name}={str(folder)!r} cannot be written: {reason}.",
                        "Choose another folder.",
                        keywords=[name],
                    )
                )
        if save and folders.is_checkpoint(save):
            problems.append(
                Problem(
                    f"save={str(save)!r} is one checkpoint.",
                    f"Give the folder that holds it, {save.parent}.",
                    keywords=["save"],
                )
            )
        with collect_into(problems):
            tokenizer = tokenizer_of(settings, inherited)
        with collect_into(problems):
            problems += _data_problems(settings, tokenizer)
        problems += _logger_problems(settings, ranks)
        problems += state_problems(callbacks)
        guard = None
        if size := tokenizer.identity["vocab_size"] if tokenizer else settings.flags.get("vocab_size"):
            guard = MemoryGuard(settings, size, device, ranks.world_size)
            problems += () if any(layout_problems(settings, ranks.world_size)) else guard.problems()
        if source:
            problems += compatibility.model_problems(source, settings, identity_beside(source, tokenizer))
            problems += contradictions(source, inherited, settings, tokenizer)
        elif not (source_problems_found or settings.own_model or settings.flags.get("perform_initialization", True)):
            problems.append(NO_FIRST_WEIGHTS)
    with ranks.checked_together() as problems:  # a new folder is made only for a run without mistakes
        if save and ranks.is_first:
            lock.take(save)
            if folders.newest(save) and not resumes:
                problems.append(
                    Problem(f"Another job has just saved in {save}.", "Start again, or choose another folder.")
                )
    with ranks.checked_together() as problems:
        if save and not shows_here(save):
            problems.append(
                Problem(
                    f"save={str(save)!r} is not the folder that rank 0 has.",
                    "Put it on a disk that all nodes share.",
                    keywords=["save"],
                )
            )
    warnings = (*settings.warnings, *idle_keywords(settings, ranks.world_size, is_gpu=device.is_gpu), *lock.warnings)
    settings = replace(settings, save=str(save) if save else None, tensorboard_dir=str(log_folder), warnings=warnings)
    return PreflightResult(settings, tokenizer, source, inherited, guard)


def tokenizer_of(settings: Settings, inherited: InheritedConfig) -> Tokenizer | None:
    flags = settings.flags
    if settings.tokenizer_type in WITH_A_VOCAB_FILE and flags.get("vocab_file"):
        if "vocab_file" in settings.inherited and inherited.tokenizer_copy:
            tokenizer = load_tokenizer(inherited.tokenizer_copy)
        else:
            tokenizer = load_vocabulary_files(settings.tokenizer_type, flags["vocab_file"], flags.get("merge_file"))
    elif settings.tokenizer_type == "HuggingFaceTokenizer" and settings.tokenizer_model:
        name = str(inherited.tokenizer_copy) if inherited.has_copy_for(settings) else settings.tokenizer_model
        tokenizer = load_tokenizer(name, trust_remote_code=flags.get("trust_remote_code", False))
    else:
        return None
    tokenizer = tokenizer.extended(flags.get("special_tokens", []), flags.get("chat_template"))
    raise_if_any(_needs_for_an_end_token(settings, tokenizer))
    return tokenizer


def identity_beside(source: CheckpointSource, tokenizer: Tokenizer | None) -> dict[str, Any] | None:
    """The tokenizer's, to compare with the checkpoint's. Early checkpoints record theirs without `special_tokens`."""
    saved = source.saved
    if tokenizer is None:
        return None
    if saved and saved.tokenizer and saved.keywords.get("special_tokens") and tokenizer.extends(saved.tokenizer):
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


def _locked_source(request: Request, save: Path | None, ranks: Ranks, lock: SaveLock) -> CheckpointSource | None:
    with ranks.checked_together():
        if save and ranks.is_first and save.is_dir() and not why_unwritable(save) and not folders.is_checkpoint(save):
            raise_if_any(name_clashes(save))
            lock.take(save)
    return find_source(request, ranks)


def _logger_problems(s: Settings, ranks: Ranks) -> Iterator[Problem]:
    if s.wandb_project and ranks.is_first and not installed("wandb"):
        yield Problem(
            "wandb_project needs the package wandb.",
            "Install it with `pip install wandb`, or remove the keyword.",
            keywords=["wandb_project"],
        )
    if s.profile and max(s.profiled_ranks, default=0) >= ranks.world_size:
        yield Problem(
            f"profile_ranks={s.profile_ranks} names a rank that this job lacks.",
            f"Use 0 to {ranks.world_size - 1}.",
            keywords=["profile_ranks"],
        )


def _log_folder(settings: Settings, save: Path | None) -> Path:
    if settings.tensorboard_dir:
        return Path(settings.tensorboard_dir).expanduser()
    if save:
        named = save if save.name not in ("", "..") else save.resolve()
        return named.with_name(f"{named.name}-logs")
    now = f"{datetime.now():%Y-%m-%d_%H-%M-%S}"
    candidates = (Path("runs", f"{now}_{number}" if number else now) for number in count())
    return next(folder for folder in candidates if not folder.exists())


def _needs_for_an_end_token(settings: Settings, tokenizer: Tokenizer) -> Iterator[Problem]:
    for name in ("reset_attention_mask", "reset_position_ids", "eod_mask_loss"):
        if getattr(settings, name) and tokenizer.identity["eod"] is None:
            yield Problem(
                f"{name}=True needs an end-of-text token, and {tokenizer.name} has none.",
                "Use a tokenizer with one.",
                keywords=[name],
            )


def _parts_without_a_document(settings: Settings) -> Iterator[Problem]:
    """A user's provider may call Megatron's builder, which splits by documents and hangs on a part that has none."""
    shares = data_paths.split_shares(settings.split)
    for prefix, _ in data_paths.weighted_prefixes(settings.data_path) if settings.data_path else ():
        if any(data_paths.missing_files("", prefix)):  # the provider may read files of another kind
            continue
        documents = FileStream(prefix).sequences
        cuts = [round(documents * sum(shares[:count])) for count in range(4)]
        for place, kind in enumerate(("train", "valid", "test")):
            if shares[place] and cuts[place] == cuts[place + 1]:
                yield Problem(
                    f"split={settings.split!r} leaves the {kind} part of {prefix} none of its {documents:,} documents.",
                    "Give it a larger share, or use more data.",
                    keywords=["split"],
                )


def _data_problems(settings: Settings, tokenizer: Tokenizer | None) -> Iterator[Problem]:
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
    ready, problems = set(), list[Problem]()  # text is prepared only for a run without mistakes
    for name in dict.fromkeys([*(name for name, _ in weighted), *valid.values(), *test.values()]):
        with collect_into(problems):
            if not any(data_paths.missing_source("", name)) and locate(name).kind != "text":
                ready.add(name)
                problems += source_problems(name, settings, tokenizer)
    yield from problems
    valid, test = ({label: name for label, name in sets.items() if name in ready} for sets in (valid, test))
    try:
        open_sources([pair for pair in weighted if pair[0] in ready], settings.split, valid, test, settings.seq_length)
    finally:
        close_files()


def source_problems(name: str, settings: Settings, tokenizer: Tokenizer | None) -> Iterator[Problem]:
    located = locate(name)
    for prefix in located.paths if located.kind == "tokens" else ():
        yield from _tokenizer_problems(prefix, settings, tokenizer)


def _tokenizer_problems(prefix: str, settings: Settings, tokenizer: Tokenizer | None) -> Iterator[Problem]:
    if not (made_with := (read_description(prefix) or {}).get("tokenizer")):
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
