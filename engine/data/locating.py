"""What a name in `data_path` stands for: token files, Cerebras HDF5 files, or text. Imports no torch."""

import glob
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pretrain_engine.config import data_paths
from pretrain_engine.config.errors import ConfigError, Problem, raise_if_any
from pretrain_engine.data.text.corpus import files_under
from pretrain_engine.data.token_files import read_description, shard_prefix


@dataclass(frozen=True)
class Located:
    kind: Literal["tokens", "hdf5", "text"]
    paths: list[str]  # prefixes or .h5 files, in their order. Text is for `Corpus` to find


def locate(name: str) -> Located:
    """Where a folder has several kinds, token files come first, since they often lie beside their text."""
    raise_if_any(data_paths.missing_source("The run", name))
    if Path(name + ".idx").is_file():
        _check_is_not_also_sharded(name)
        return Located("tokens", [name])
    shards = data_paths.shards_of(name)
    files = [file for match in shards or data_paths.matches_of(name) for file in files_under(Path(match))]
    prefixes = sorted({str(file.with_suffix("")) for file in files if file.suffix in (".bin", ".idx")})
    if any(Path(prefix + ".idx").is_file() for prefix in prefixes):
        raise_if_any(problem for prefix in prefixes for problem in data_paths.missing_files(name, prefix))
        if shards or Path(name).is_dir():  # a glob may well mean only some
            _check_shards_are_complete(name, prefixes)
        with_tokens = [each for each in prefixes if (read_description(each) or {}).get("tokens") != 0]
        if with_tokens:
            return Located("tokens", with_tokens)
        raise ConfigError(Problem(f"{name} holds no token.", "Prepare it again from input that has text."))
    hdf5 = [str(file) for file in files if file.suffix.lower() in (".h5", ".hdf5")]
    if hdf5:
        return Located("hdf5", hdf5)
    return Located("text", [])


def _check_is_not_also_sharded(prefix: str) -> None:
    shards = data_paths.shards_of(prefix)
    if shards:
        raise ConfigError(
            Problem(f"{prefix} exists whole, and in shards such as {shards[0]}.", "Delete one of the sets.")
        )


def _check_shards_are_complete(name: str, prefixes: list[str]) -> None:
    found = defaultdict(set)
    counts = defaultdict(set)
    for whole in set(prefixes) & {prefix[: -len(shard_prefix("", 0, 0))] for prefix in prefixes}:
        _check_is_not_also_sharded(whole)
    for prefix in prefixes:
        shard = (read_description(prefix) or {}).get("shard")
        if shard:
            found[shard["of"], shard["count"]].add(shard["index"])
            counts[shard["of"]].add(shard["count"])
    for (corpus, count), indices in found.items():
        if len(counts[corpus]) > 1:
            raise ConfigError(
                Problem(
                    f"{name} holds the same text twice, in {' and in '.join(map(str, sorted(counts[corpus])))} shards.",
                    "Delete one of the sets.",
                )
            )
        missing = sorted(set(range(count)) - indices)
        if missing:
            raise ConfigError(
                Problem(
                    f"{name} lacks {len(missing)} of {count} shards.",
                    f"Run `prepare` with --shard {missing[0]}/{count} on the same inputs and options, or take the "
                    f"others alone with a glob such as {glob.escape(prefixes[0])[:-12]}*.",
                )
            )
