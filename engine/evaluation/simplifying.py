"""Takes keywords out of a run, each with those that do nothing without it. Imports no torch."""

from collections.abc import Iterable, Mapping
from typing import Any

from pretrain_engine.config.table import TABLE
from pretrain_engine.config.table.rows import Effect, Values


def without(keywords: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
    before = _acting(keywords)
    unwanted = set(names)
    while True:
        kept = {name: value for name, value in keywords.items() if name not in unwanted}
        orphans = (before & kept.keys()) - _acting(kept)
        if not orphans:
            return kept
        unwanted |= orphans


def _acting(keywords: Mapping[str, Any]) -> set[str]:
    values = Values({"own_model": False, "own_data": False, "bf16": False} | dict(keywords))
    return {name for name in keywords if name in TABLE and not TABLE[name].unmet(values)}


def with_effect(keywords: Mapping[str, Any], *effects: Effect) -> list[str]:
    return [name for name in keywords if name in TABLE and TABLE[name].effect in effects]


def on_one_process(keywords: Mapping[str, Any]) -> dict[str, Any]:
    spreading = with_effect(keywords, Effect.LAYOUT)
    if keywords.get("moe_token_dispatcher_type") == "flex":
        spreading.append("moe_token_dispatcher_type")
    alone = without(keywords, spreading)
    if "hybrid_layer_pattern" in alone:
        alone["hybrid_layer_pattern"] = alone["hybrid_layer_pattern"].replace("|", "")  # the stages' bounds
    return alone
