"""A run's records in Weights & Biases."""

from pathlib import Path
from typing import Any

from pretrain_engine.config.errors import ConfigError
from pretrain_engine.config.keywords import Settings
from pretrain_engine.training.metrics import Record, scalars


class WandbLog:
    """One W&B run for one save folder, however often it is resumed."""

    def __init__(self, s: Settings, run_id: str) -> None:
        import wandb

        folder = Path(s.wandb_save_dir or str(s.tensorboard_dir)).expanduser()
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._run: Any = wandb.init(
                project=s.wandb_project,
                entity=s.wandb_entity,
                name=s.wandb_exp_name,
                dir=folder,
                id=run_id,
                resume="allow",
                config=s.as_keywords(),
                allow_val_change=True,
                reinit="create_new",  # a run that the user's script has opened stays its own
                settings=wandb.Settings(console="off"),
            )
        except (wandb.Error, OSError, ValueError) as error:
            raise ConfigError(
                f"Weights & Biases does not start: {str(error).rstrip('.')}. "
                "Run `wandb login`, set WANDB_MODE=offline, or remove wandb_project."
            ) from error
        # W&B's own step may never go back, and it would drop what follows a resume from an earlier checkpoint.
        self._run.define_metric("*", step_metric="iteration")

    def write(self, record: Record) -> None:
        self._run.log(scalars(record) | {"iteration": record["iteration"]})

    def __enter__(self) -> "WandbLog":
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        self._run.finish(exit_code=0 if kind is None else 1)
