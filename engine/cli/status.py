import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pretrain_engine.cli.options import AsJson, Save
from pretrain_engine.config.registry import RECIPE_KINDS
from pretrain_engine.launch.handle import RunHandle, summary
from pretrain_engine.planning.wording import duration

_NAMED = 5


def status(save: Save, as_json: AsJson = False) -> None:
    """Tell how a run is doing: progress, loss, time left, goodput and checkpoints."""
    facts = summary(RunHandle(save))
    print(json.dumps(facts, indent=2) if as_json else "\n".join(f"{label:<13}{text}" for label, text in _rows(facts)))


def _rows(facts: dict[str, Any]) -> Iterator[tuple[str, str]]:
    yield "status", facts["status"]
    if facts["cause"]:
        yield "cause", facts["cause"]
    total = facts["train_iters"]
    if total:
        yield "step", f"{facts['iteration']:,} of {total:,} ({facts['iteration'] / total:.1%})"
    if facts["loss"] is not None:
        yield "loss", f"{facts['loss']:.4f}"
    for kind in RECIPE_KINDS.values():
        yield from ((name, f"{facts[name]:.4g}") for name in kind.progress([]).values if facts[name] is not None)
    for record in (record for record in facts["valid"] if record["loss"] is not None):
        yield "valid", f"{record['dataset']}: loss {record['loss']:.4f} at step {record['iteration']:,}"
    if facts["seconds_left"]:
        yield (
            "time left",
            f"{duration(facts['seconds_left'])} of training, at {facts['tokens_per_second']:,.0f} tokens/s",
        )
    if facts["goodput"] is not None:
        yield "goodput", f"{facts['goodput']:.1%}"
    names = [Path(each).name for each in facts["checkpoints"]]
    earlier = f"{len(names) - _NAMED} earlier, " if len(names) > _NAMED else ""
    yield "checkpoints", earlier + (", ".join(names[-_NAMED:]) or "none yet")
    yield from ((name, facts[name]) for name in ("logs", "output") if facts[name])
