import json
import re
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from pretrain_engine.cli.options import AsJson
from pretrain_engine.config.errors import ConfigError, Problem
from pretrain_engine.runtime.output import stdout_kept_clear

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # junk may hold what a terminal would carry out


def samples(
    save: Annotated[Path, typer.Argument(help="A run's save folder, or one of its iter_* folders.")],
    step: Annotated[int, typer.Option(min=1, metavar="N", help="From 1. It need not have been trained yet.")],
    as_json: AsJson = False,
) -> None:
    """Show the text that a step trains on. Where only some of it is predicted, that is in double brackets."""
    if not save.expanduser().is_dir():
        raise ConfigError(Problem(f"There is no folder {save}.", "Give a run's `save` folder."))
    with stdout_kept_clear() if as_json else nullcontext():
        from pretrain_engine.evaluation.step_samples import samples_of

        found = samples_of(save.expanduser(), step)
    if as_json:
        print(json.dumps(list(map(asdict, found))))
        return
    for number, sample in enumerate(found, 1):
        print(f"--- step {step}, sample {number} of {len(found)}: {sample.source} from {sample.start:,}")
        text = sample.text
        if not all(sample.loss_mask):
            text = "".join(f"\u27e6{part}\u27e7" if is_predicted else part for part, is_predicted in sample.parts)
        print(_CONTROL.sub(lambda control: f"\\x{ord(control[0]):02x}", text))
