"""The checks that need the job's processes, its files or its tokenizer. They run before Megatron starts."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import count
from pathlib import Path

from pretrain_engine.checkpoints import compatibility, folders
from pretrain_engine.checkpoints.description import Description
from pretrain_engine.config import data_paths
from pretrain_engine.config.checks import layout_problems, missing_data
from pretrain_engine.config.errors import collect_into
from pretrain_engine.config.keywords import Settings
from pretrain_engine.data.sources import open_sources
from pretrain_engine.data.streams import FileStream
from pretrain_engine.data.token_files import read_description
from pretrain_engine.data.tokenizer import Tokenizer, load_tokenizer
from pretrain_engine.runtime.device import Device, device_problems, with_device_defaults
from pretrain_engine.runtime.files import why_unwritable
from pretrain_engine.runtime.ranks import Ranks


@dataclass(frozen=True)
class Resume:
    folder: Path
    saved: Description


@dataclass(frozen=True)
class Cleared:
    """A run that has passed the checks."""

    settings: Settings  # with the defaults that follow from the device, and a log folder
    tokenizer: Tokenizer | None  # None for Megatron's other tokenizer types
    resume: Resume | None


def preflight(settings: Settings, device: Device, ranks: Ranks) -> Cleared:
    """Raises one ConfigError, the same on every rank, with all that any rank finds."""
    settings = with_device_defaults(settings, device)
    save = Path(settings.save).expanduser() if settings.save else None
    mine = (settings.as_keywords(), folders.newest(save) if save else None)
    first_keywords, newest = ranks.from_rank(0, mine)
    log_folder = ranks.from_rank(0, _log_folder(settings, save))
    tokenizer = resume = None

    with ranks.checked_together() as problems:
        problems += [
            f"{name} is {mine[0].get(name)!r}, but {first_keywords.get(name)!r} on rank 0. "
            "Give every rank the same keywords."
            for name in mine[0] | first_keywords
            if mine[0].get(name) != first_keywords.get(name)
        ]
        problems += layout_problems(settings, ranks.world_size)
        problems += device_problems(settings, device)
        for name, folder in (("save", save), ("tensorboard_dir", log_folder if ranks.is_first else None)):
            if folder and (reason := why_unwritable(folder)):
                problems.append(f"{name}={str(folder)!r} cannot be written: {reason}. Choose another folder.")
        if save and folders.find(save) == save:
            problems.append(f"save={str(save)!r} is one checkpoint. Give the folder that holds it, {save.parent}.")
        if settings.tokenizer_type == "HuggingFaceTokenizer" and settings.tokenizer_model:
            with collect_into(problems):
                trusted = settings.flags.get("trust_remote_code", False)
                tokenizer = load_tokenizer(settings.tokenizer_model, trust_remote_code=trusted)
                problems += _needs_for_an_end_token(settings, tokenizer)
        with collect_into(problems):
            problems += _data_problems(settings, tokenizer)
        if mine[1] != newest:
            problems.append(f"The newest checkpoint is {mine[1]}, but {newest} on rank 0. Put `save` on a shared disk.")
        elif newest:
            resume = Resume(newest, Description.read(newest))
            problems += compatibility.model_problems(
                newest, resume.saved, settings, tokenizer.identity if tokenizer else None
            )
    return Cleared(
        replace(settings, save=str(save) if save else None, tensorboard_dir=str(log_folder)), tokenizer, resume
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


def _needs_for_an_end_token(settings: Settings, tokenizer: Tokenizer) -> Iterator[str]:
    for name in ("reset_attention_mask", "reset_position_ids", "eod_mask_loss"):
        if getattr(settings, name) and tokenizer.identity["eod"] is None:
            yield f"{name}=True needs an end-of-text token, and {tokenizer.name} has none. Use a tokenizer with one."


def _parts_without_a_document(settings: Settings) -> Iterator[str]:
    """A user's provider may call Megatron's builder, which splits by documents and hangs on a part that has none."""
    shares = data_paths.split_shares(settings.split)
    for prefix, _ in data_paths.weighted_prefixes(settings.data_path) if settings.data_path else ():
        if any(data_paths.missing_files("", prefix)):  # the provider may read files of another kind
            continue
        documents = FileStream(prefix).sequences
        cuts = [round(documents * sum(shares[:count])) for count in range(4)]
        for place, kind in enumerate(("train", "valid", "test")):
            if shares[place] and cuts[place] == cuts[place + 1]:
                yield (
                    f"split={settings.split!r} leaves the {kind} part of {prefix} none of its {documents:,} documents. "
                    "Give it a larger share, or use more data."
                )


def _data_problems(settings: Settings, tokenizer: Tokenizer | None) -> Iterator[str]:
    if settings.mock_data:
        return
    if settings.own_data:
        yield from _parts_without_a_document(settings)
        return
    yield from missing_data(settings)

    def is_there(prefix: str) -> bool:
        return not any(data_paths.missing_files("", prefix))

    blend = [pair for pair in data_paths.weighted_prefixes(settings.data_path) if is_there(pair[0])]
    valid, test = (
        {name: prefix for name, prefix in data_paths.named_prefixes(kind, value).items() if is_there(prefix)}
        for kind, value in (("valid", settings.valid_data_path), ("test", settings.test_data_path))
    )
    for prefix in [*(prefix for prefix, _ in blend), *valid.values(), *test.values()]:
        made_with = (read_description(prefix) or {}).get("tokenizer")
        if tokenizer and made_with and made_with["fingerprint"] != tokenizer.identity["fingerprint"]:
            yield (
                f"{prefix} was made with the tokenizer {made_with['name']}, and tokenizer_model={tokenizer.name!r} "
                "has another vocabulary. Use that tokenizer, or prepare the data again with this one."
            )
    open_sources(blend, settings.split, valid, test, settings.seq_length)
