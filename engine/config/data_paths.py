"""The spellings of `data_path`, `valid_data_path` and `split`."""

import glob
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pretrain_engine.config.errors import ConfigError


def _number(item: Any) -> float | None:
    try:
        return None if isinstance(item, bool) else float(item)
    except (TypeError, ValueError):
        return None


def _prefix(name: str, item: Any) -> str:
    if not isinstance(item, str) or not item:
        raise ConfigError(f"{name} holds {item!r} where a prefix belongs. Give the path of PREFIX.bin.")
    return str(Path(item).expanduser()).removesuffix(".bin").removesuffix(".idx")


def weighted_prefixes(value: Any) -> list[tuple[str, float | None]]:
    """`data_path` as (prefix, weight) pairs. Without weights, each source counts by its size."""
    items = [value] if isinstance(value, str) else value
    if not items:
        raise ConfigError("data_path is empty. Name at least one prefix.")
    if isinstance(items, dict):
        pairs = list(items.items())
    elif len(items) == 1 or _number(items[0]) is None:
        return [(_prefix("data_path", item), None) for item in items]
    elif len(items) % 2:
        raise ConfigError(f"data_path={value!r} has an odd length. Write [weight, prefix, weight, prefix].")
    else:
        pairs = list(zip(items[1::2], items[::2], strict=True))
    for prefix, weight in pairs:
        if not 0 < (_number(weight) or 0) < math.inf:
            raise ConfigError(f"data_path gives {prefix} the weight {weight!r}. Give a number above 0.")
    return [(_prefix("data_path", prefix), float(weight)) for prefix, weight in pairs]


def named_prefixes(kind: str, value: Any) -> dict[str, str]:
    """Held-out sets of a kind, `valid` or `test`, by the names that their metrics get."""
    keyword = f"{kind}_data_path"
    if isinstance(value, dict):
        return {name: _prefix(keyword, item) for name, item in value.items()}
    prefixes = [_prefix(keyword, item) for item in ([value] if isinstance(value, str) else value or [])]
    if len(prefixes) == 1:
        return {kind: prefixes[0]}
    by_file_name = {Path(prefix).name: prefix for prefix in prefixes}
    return by_file_name if len(by_file_name) == len(prefixes) else {prefix: prefix for prefix in prefixes}


def split_shares(value: Any) -> tuple[float, float, float]:
    """The shares of training, validation and test, which add up to 1."""
    if value is None:
        return 1.0, 0.0, 0.0
    parts = [_number(part) for part in (re.split(r"[,/]", value) if isinstance(value, str) else value)]
    shares = [part for part in parts if part is not None and 0 <= part < math.inf]
    if len(shares) != len(parts) or not 1 <= len(shares) <= 3 or not shares[0]:
        raise ConfigError(
            f"split={value!r} is not valid. Give the shares of training (above 0), validation and test, "
            'such as "98,1,1".'
        )
    train, valid, test = (share / sum(shares) for share in [*shares, 0, 0][:3])
    return train, valid, test


def shards_of(prefix: str) -> list[str]:
    """The indices that `prepare --shard` wrote for this prefix."""
    return sorted(glob.glob(f"{glob.escape(prefix)}-{'[0-9]' * 5}-of-{'[0-9]' * 5}.idx"))


def matches_of(name: str) -> list[str]:
    """The file or folder, or else what the name matches as a glob, also of prefixes."""
    if Path(name).exists():
        return [name]
    return sorted({match for suffix in ("", ".idx") for match in glob.glob(name + suffix, recursive=True)})


def missing_source(keyword: str, name: str) -> Iterator[str]:
    is_dataset = name.startswith("hf:") or ("@" in name and Path(name.rpartition("@")[0], "dataset_dict.json").exists())
    if not (is_dataset or Path(name).exists() or shards_of(name) or (glob.has_magic(name) and matches_of(name))):
        yield from missing_files(keyword, name)


def missing_files(keyword: str, prefix: str) -> Iterator[str]:
    missing = [prefix + suffix for suffix in (".bin", ".idx") if not Path(prefix + suffix).is_file()]
    if not missing:
        return
    folder = Path(prefix).parent
    nearby = sorted(str(path.with_suffix("")) for path in folder.glob("*.idx"))[:5]
    fix = "Give the prefix of token data from `pretrain-engine prepare`, a text file, a folder, a glob or hf:DATASET"
    if nearby and prefix not in nearby:
        fix += f", or use what is there: {', '.join(nearby)}"
    yield f"{keyword} names {prefix}, but there is no {' and no '.join(missing)}. {fix}."
