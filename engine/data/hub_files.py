"""Single files of a model on the Hugging Face hub. A hub that fails must not pass for a model that lacks a file."""

import warnings
from pathlib import Path

from huggingface_hub import hf_hub_download, is_offline_mode, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError


def hub_file(model: str, name: str, revision: str | None = None) -> Path | None:
    """None if the model has no such file. Raises `LocalEntryNotFoundError` if the hub does not tell."""
    # The cache also remembers which files a commit lacks, and gives an object that is no path for those.
    cached = try_to_load_from_cache(model, name, revision=revision)
    if revision and cached is not None:
        return Path(cached) if isinstance(cached, str) else None
    try:
        return Path(hf_hub_download(model, name, revision=revision))
    except LocalEntryNotFoundError as error:
        # A mirror answers 404 without the hub's header for a missing file. Offline, the user has chosen the cache.
        status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
        if status == 404 or is_offline_mode():
            return None
        raise
    except EntryNotFoundError:
        return None


def is_unknown_offline(model: str, name: str, revision: str | None) -> bool:
    return bool(is_offline_mode()) and try_to_load_from_cache(model, name, revision=revision) is None


def cached_revision(model: str, name: str) -> str | None:
    """The commit whose copy of that file is in the cache."""
    cached = try_to_load_from_cache(model, name)
    return Path(cached).parent.name if isinstance(cached, str) else None


def was_fetched_since(model: str, name: str, moment: float) -> bool:
    cached = try_to_load_from_cache(model, name)
    return isinstance(cached, str) and Path(cached).lstat().st_mtime > moment - 1  # file times are coarse


def optional_hub_file(model: str, name: str, revision: str | None, *, hub_has_answered: bool) -> Path | None:
    """Also None on a node without a network, where the cache is all that there will ever be."""
    try:
        return hub_file(model, name, revision)
    except LocalEntryNotFoundError as error:
        if hub_has_answered or type(error.__cause__).__name__ not in ("ConnectError", "ConnectTimeout"):
            raise
    warnings.warn(
        f"The hub is not reached, so {model} is taken to have no {name}. Set HF_HUB_OFFLINE=1 if that is right.",
        stacklevel=1,
    )
    return None
