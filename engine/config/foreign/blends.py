"""Megatron's blends of token files, which NeMo spells in the same way."""

import re
from typing import Any

from pretrain_engine.config.foreign.translation import Translation


def _weight(item: Any) -> float | None:
    try:
        return float(item)
    except (TypeError, ValueError):
        return None


def _pairs(items: list[Any]) -> list[tuple[str, float]] | None:
    """None unless a weight stands before each prefix."""
    weights = [_weight(each) for each in items[::2]]
    if len(items) % 2 or None in weights:
        return None
    return [(str(prefix), weight) for prefix, weight in zip(items[1::2], weights, strict=True) if weight]


def weighted(pairs: list[tuple[str, float]]) -> Any:
    """The shortest spelling of `data_path`."""
    if len(pairs) == 1:
        return pairs[0][0]
    if len(dict(pairs)) == len(pairs):
        return dict(pairs)
    return [item for prefix, weight in pairs for item in (weight, prefix)]


def training_blend(items: list[Any]) -> Any:
    pairs = _pairs(items)
    if pairs is not None:
        return weighted(pairs)
    return str(items[0]) if len(items) == 1 else list(map(str, items))


def held_out_sets(job: Translation, setting: str, items: list[Any]) -> Any:
    pairs = _pairs(items)
    prefixes = list(dict.fromkeys(map(str, items if pairs is None else dict(pairs))))
    if len(prefixes) > 1:
        job.notes.append(f"Each set of {setting} is scored by itself, and not as a blend.")
    return prefixes[0] if len(prefixes) == 1 else prefixes


def split_of(text: Any) -> str:
    """Megatron takes the numbers in it, whatever stands between them."""
    return ",".join(re.findall(r"[.0-9]+", str(text))) or str(text)
