"""Checks of Megatron's further flags, which it would ignore, or fail on only once the model is built."""

from collections.abc import Iterator, Mapping
from typing import Any

from pretrain_engine.config import value_types
from pretrain_engine.config.errors import Problem
from pretrain_engine.config.keywords import Settings
from pretrain_engine.config.layer_patterns import layer_pattern
from pretrain_engine.config.table import TABLE
from pretrain_engine.config.table.rows import Values, default_of


def lacks_its_switch(name: str, given: Settings | Mapping[str, Any]) -> str | None:
    """The keyword and value without which that one is refused, if they are not among the `given`."""
    values = Values(given)
    return next((each.words for each in TABLE[name].when if each.is_required and not each.holds(values)), None)


def flags_have_their_switch(s: Settings) -> Iterator[Problem]:
    for name in sorted(s.explicit):
        is_usual = s.value(name) in (default_of(name), [])
        switch = None if is_usual else lacks_its_switch(name, s)
        if switch:
            yield Problem(f"{name} has no effect without {switch}.", f"Add that, or remove {name}.", keywords=[name])
    given = s.flags
    if ("start_weight_decay" in given or "end_weight_decay" in given) and "weight_decay_incr_style" not in given:
        yield Problem(
            "A changing weight decay needs all of start_weight_decay, end_weight_decay and weight_decay_incr_style.",
            "Add those that are missing.",
            keywords=["start_weight_decay", "end_weight_decay", "weight_decay_incr_style"],
        )


def flags_are_in_range(s: Settings) -> Iterator[Problem]:
    for name, value in s.flags.items():
        annotation = TABLE[name].range
        if annotation:
            try:
                value_types.convert(annotation, value)
            except ValueError:
                yield Problem(
                    f"{name}={value!r} is not valid.", f"Give {value_types.describe(annotation)}.", keywords=[name]
                )
    for name in ("moe_layer_freq", "window_attn_skip_freq", "no_rope_freq", "linear_attention_freq"):
        pattern = layer_pattern(s.flags.get(name, 1))
        if pattern is None:
            yield Problem(
                f"{name}={s.flags[name]!r} is not valid.",
                "Give a period from 1, or a 0 or 1 for each layer.",
                keywords=[name],
            )
        elif isinstance(pattern, list) and len(pattern) != s.num_layers:
            yield Problem(
                f"{name} has {len(pattern)} entries for num_layers={s.num_layers}.",
                "Give one a layer.",
                keywords=[name, "num_layers"],
            )
    window = s.flags.get("window_size", "")
    if not isinstance(window, str) and not (isinstance(window, list) and list(map(type, window)) == [int, int]):
        yield Problem(
            f"window_size={window!r} is not valid.",
            "Give the keys before and after a token, such as [4095, 0].",
            keywords=["window_size"],
        )
