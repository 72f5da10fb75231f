"""Checks of the keywords that steer the run and not the model: checkpoints, profiling and loggers."""

from collections.abc import Iterator

from pretrain_engine.config import data_paths
from pretrain_engine.config.checks import Check
from pretrain_engine.config.keywords import KEYWORDS, Settings


def one_starting_point(s: Settings) -> Iterator[str]:
    if s.load and s.pretrained_checkpoint:
        yield (
            "load and pretrained_checkpoint both name where the run starts. Keep `load` to go on with the "
            "optimizer, step and data position, or pretrained_checkpoint to take the weights alone."
        )


def retention_has_checkpoints(s: Settings) -> Iterator[str]:
    for name in ("keep_last", "keep_best"):
        if getattr(s, name) and not s.save:
            yield f"{name} is for the checkpoints in `save`, and there is none. Add save, or remove {name}."


def the_best_can_be_told(s: Settings) -> Iterator[str]:
    if s.mock_data:
        validates = s.eval_iters > 0
    else:
        validates = s.eval_iters != 0 and bool(s.own_data or s.valid_data_path or data_paths.split_shares(s.split)[1])
    if s.keep_best and not validates:
        yield NO_VALIDATION


def options_have_their_switch(s: Settings) -> Iterator[str]:
    for prefix, switch, example in (("profile_", "profile", "profile=True"), ("wandb_", "wandb_project", "it")):
        for name in sorted(s.explicit):
            if name.startswith(prefix) and getattr(s, name) != KEYWORDS[name].default and not getattr(s, switch):
                yield f"{name} has no effect without {switch}. Add {example}, or remove {name}."


def profiled_steps_exist(s: Settings) -> Iterator[str]:
    if s.profile and s.profile_step_start >= min(s.profile_step_end, s.train_iters):
        yield (
            f"No step lies after profile_step_start={s.profile_step_start} and within profile_step_end="
            f"{s.profile_step_end} and train_iters={s.train_iters}. Lower profile_step_start."
        )


NO_VALIDATION = (
    "keep_best ranks checkpoints by validation loss, and this run has no validation. "
    "Give it validation data (`split` or valid_data_path) and eval_iters other than 0, or use keep_last."
)
RUN_CHECKS: list[Check] = [
    one_starting_point,
    retention_has_checkpoints,
    the_best_can_be_told,
    options_have_their_switch,
    profiled_steps_exist,
]
