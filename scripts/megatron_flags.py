"""Writes the table of Megatron's flags, which lets keywords be checked without importing torch."""

import argparse
import json
from enum import Enum
from pathlib import Path
from typing import Any

TABLE = Path(__file__).parents[1] / "engine/config/megatron_flags.json"


def _entry(action: argparse.Action, option: str, default: Any) -> dict[str, Any]:
    entry: dict[str, Any] = {"arg": action.dest}
    if action.nargs == 0:
        paired = isinstance(action, argparse.BooleanOptionalAction)
        entry["type"] = "bool"
        if option.startswith("--no-") if paired else not action.const:
            entry["negated"] = True
    else:
        entry["type"] = action.type.__name__ if action.type in (int, float, str, bool) else "any"
        if action.nargs is not None:
            entry["many"] = True
        if action.choices:
            entry["choices"] = [item.name if isinstance(item, Enum) else item for item in action.choices]
    if isinstance(default, bool | int | float | str | Enum):
        entry["default"] = default.name if isinstance(default, Enum) else default
    return entry


def render() -> str:
    from pretrain_engine.runtime.arguments import megatron_parser

    parser = megatron_parser()
    defaults = vars(parser.parse_args([]))
    defaults["local_rank"] = 0  # Megatron reads this default from the environment
    entries = {
        option[2:].replace("-", "_"): _entry(action, option, defaults[action.dest])
        for action in parser._actions
        for option in action.option_strings
        if action.dest in defaults
    }
    lines = (f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in sorted(entries.items()))
    return "{\n" + ",\n".join(lines) + "\n}\n"


if __name__ == "__main__":
    TABLE.write_text(render())
