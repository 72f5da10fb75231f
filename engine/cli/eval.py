import json
import os
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import typer

from pretrain_engine.checkpoints import folders
from pretrain_engine.cli.options import AsJson
from pretrain_engine.config.assignments import read_assignments
from pretrain_engine.config.data_paths import missing_source, named_prefixes
from pretrain_engine.config.errors import ConfigError, Problem, raise_if_any
from pretrain_engine.runtime.output import stdout_kept_clear


def evaluate(
    checkpoint: Annotated[
        str, typer.Argument(help="A save folder, an iter_* folder, a Hugging Face folder or a hub id.")
    ],
    data: Annotated[list[str], typer.Option(metavar="PATH", help="Anything that data_path takes. May be repeated.")],
    keywords: Annotated[
        list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Such as tp=2 or micro_batch_size=8.")
    ] = None,
    seq_length: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Predictions in a window. Unset means the checkpoint's.")
    ] = None,
    every: Annotated[bool, typer.Option("--all", help="Score every checkpoint, and draw the curves.")] = False,
    tensorboard_dir: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Where --all draws. Unset means the run's logs.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Score checkpoints on held-out data: loss, perplexity, bits per byte and accuracy."""
    values = read_assignments([*(keywords or []), *([f"seq_length={seq_length}"] if seq_length else [])])
    if tensorboard_dir and not every:
        raise ConfigError(Problem("--tensorboard-dir is for the curves of --all.", "Add that, or remove it."))
    checkpoints = folders.to_score(checkpoint, every=every)
    records = []
    refusals: list[Problem] = []
    if "WORLD_SIZE" not in os.environ:  # a job's ranks report together
        raise_if_any(each for name in data for each in missing_source("--data", named_prefixes("valid", name)["valid"]))

    from pretrain_engine.pretrain import load_providers
    from pretrain_engine.training import evaluation
    from pretrain_engine.training.metrics import for_json
    from pretrain_engine.training.report import scores_line
    from pretrain_engine.training.scoring import scorer

    logs = None
    if every:
        logs = evaluation.logs_of(Path(checkpoint).expanduser(), tensorboard_dir)
    with stdout_kept_clear() if as_json else nullcontext(), scorer(load_providers({})) as job:

        def log(text: str) -> None:
            if job.ranks.is_first:
                print(text, flush=True)

        for record in evaluation.evaluate(
            job, job.ranks.from_rank(0, checkpoints), evaluation.data_sets(data), values, log, refusals
        ):
            records.append(record)
            log(f"step {record['iteration']}  {scores_line(record)}")
        if logs and job.ranks.is_first:
            evaluation.write_curves(records, logs)
            log(f"The curves are in {logs / 'eval'}.")
    if as_json and job.ranks.is_first:
        print(json.dumps(list(map(for_json, records)), indent=2))
    raise_if_any(refusals)
