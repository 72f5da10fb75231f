"""Single files of a model on the Hugging Face hub. A hub that fails must not pass for a model that lacks a file."""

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
    except LocalEntryNotFoundError:
        if is_offline_mode():  # the user has chosen to work with what is in the cache
            return None
        raise
    except EntryNotFoundError:
        return None


def cached_revision(model: str, name: str) -> str | None:
    """The commit whose copy of that file is in the cache."""
    cached = try_to_load_from_cache(model, name)
    return Path(cached).parent.name if isinstance(cached, str) else None


def is_without_a_network(error: BaseException) -> bool:
    """As on a compute node, where the cache is all that there will ever be. A hub that answers badly is not that."""
    return type(error.__cause__).__name__ in ("ConnectError", "ConnectTimeout")
