"""`GSPOEngine`: prompts and a reward function in, result out."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, replace
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

from pretrain_engine.config import import_paths, rollout_keywords
from pretrain_engine.config.errors import ConfigError, Problem, collect_into, raise_if_any
from pretrain_engine.config.launch_options import LaunchOptions
from pretrain_engine.config.recipes import Recipe
from pretrain_engine.config.spelling import read_keywords
from pretrain_engine.pretrain import PretrainEngine
from pretrain_engine.rl.rewards import Sample
from pretrain_engine.runtime.provider_calls import Providers

if TYPE_CHECKING:
    from pretrain_engine.launch.submit import Launch
    from pretrain_engine.planning.plan import Plan
    from pretrain_engine.rl.prompts import Row
    from pretrain_engine.training.run import BatchSourceFactory

_CHECKS = (
    rollout_keywords.steps_fill_a_rollout,
    rollout_keywords.prompts_have_room,
    rollout_keywords.servers_have_a_folder,
)
_STOOD_IN_FOR = {
    "train_iters": "Use num_rollout.",
    "train_valid_test_datasets_provider": "Use prompts.",
    "forward_step": "Remove it: the loss is GSPO's.",
}


class GSPOEngine(PretrainEngine):
    """One run of Group Sequence Policy Optimization, on all the weights.

    `prompts` is a JSONL file, or a finite iterable of rows. A row has `prompt` or `messages`, and may have `label`.
    `reward_fn(sample)`, plain or async, returns a number. The keywords are in docs/keywords.md, and `run`, `plan`,
    `launch` and `from_yaml` are `PretrainEngine`'s.
    """

    _KIND = "gspo"

    def __init__(
        self,
        prompts: str | os.PathLike[str] | Iterable[Mapping[str, Any]] | None = None,
        reward_fn: Callable[[Sample], Any] | str | None = None,
        **keywords: Any,
    ) -> None:
        problems = [
            Problem(f"{name} is not for GSPO.", fix)
            for name, fix in _STOOD_IN_FOR.items()
            if keywords.pop(name, None) is not None
        ]
        rollouts, others = None, rollout_keywords.of_the_class(keywords)
        with collect_into(problems):
            self._prompts = _read(prompts)
        if isinstance(reward_fn, str):
            problems += import_paths.problems("reward_fn", reward_fn)
        elif not callable(reward_fn):
            problems.append(
                Problem(
                    f"reward_fn must be a function, not {type(reward_fn).__name__}.",
                    "Give one that takes a sample.",
                    keywords=["reward_fn"],
                )
            )
        with collect_into(problems):
            rollouts = rollout_keywords.read_rollouts(keywords)
        if not (refused := list(rollout_keywords.refused(read_keywords(others).values))):
            self._own_checks = [partial(check, rollouts) for check in _CHECKS] if rollouts else []
            with collect_into(problems):
                super().__init__(**rollout_keywords.for_the_class(others, rollouts))
        raise_if_any(problems + refused)
        assert rollouts and reward_fn
        self._rollouts, self._reward_fn = rollouts, reward_fn

    def _brings_its_data(self) -> bool:
        return True

    def plan(self, devices: int | None = None, device: str | float = "h100") -> "Plan":
        from pretrain_engine.rl.planning import with_rollouts

        plan = with_rollouts(super().plan(devices, device), self._rollouts, LaunchOptions.read(self._launch))
        return replace(
            plan, warnings=[*plan.warnings, *(f"{each.cause.removesuffix('.')} here." for each in self._missing())]
        )

    def check(self, nproc: int) -> NoReturn:
        raise ConfigError(
            Problem("`check` is for pretraining.", "Check this model and layout with PretrainEngine, on any data.")
        )

    def _missing(self) -> list[Problem]:
        from pretrain_engine.rl.prompts import missing_file

        return list(missing_file(self._prompts)) if isinstance(self._prompts, str) else []

    def _launch_with(self, options: LaunchOptions, *, slurm: bool) -> "Launch":
        from pretrain_engine.launch.submit import Launch
        from pretrain_engine.rl.prompts import as_file

        references = self._references()
        mistakes = list(import_paths.problems("reward_fn", references["reward_fn"]))
        if options.rollout_devices and self._rollouts.urls:
            mistakes.append(
                Problem(
                    "launch.rollout_devices starts servers, and rollout_urls names others.",
                    "Keep one of them.",
                    keywords=["launch.rollout_devices", "rollout_urls"],
                )
            )
        files = {} if isinstance(self._prompts, str) else {"prompts": as_file(self._prompts)}
        return Launch(self._request, references, options, slurm, mistakes, self._missing(), files)

    def _references(self) -> dict[str, Any]:
        function = self._reward_fn
        return super()._references() | {
            "engine": self._KIND,
            "prompts": self._prompts if isinstance(self._prompts, str) else None,
            "reward_fn": function if isinstance(function, str) else import_paths.path_of(function),
            **dict.fromkeys(("train_iters", "num_workers")),  # the run fills them in, and a recipe may not
            **asdict(self._rollouts),
        }

    def _feeding(self, providers: Providers) -> tuple[Providers, "BatchSourceFactory"]:
        from pretrain_engine.rl.feeding import Rollouts, Task
        from pretrain_engine.rl.objective import forward_step

        function = (
            import_paths.load("reward_fn", self._reward_fn) if isinstance(self._reward_fn, str) else self._reward_fn
        )
        task = Task(self._prompts, function, self._rollouts)
        return replace(providers, forward_step=forward_step), partial(Rollouts, task)


def engine_of(recipe: Recipe) -> PretrainEngine:
    """Of the class that the recipe's `engine` names."""
    return (GSPOEngine if recipe.keywords.get("engine") == GSPOEngine._KIND else PretrainEngine)._of(recipe)


def _read(prompts: Any) -> "str | list[Row]":
    """A file is read by `run`: a script may write it after the constructor."""
    from pretrain_engine.rl.prompts import rows_in

    if isinstance(prompts, str | os.PathLike):
        return str(os.fspath(prompts))
    if isinstance(prompts, Mapping | bytes) or not (isinstance(prompts, Iterable) or hasattr(prompts, "__getitem__")):
        raise ConfigError(
            Problem(
                f"prompts must be a JSONL file or a list of rows, not {type(prompts).__name__}.",
                "Give one.",
                keywords=["prompts"],
            )
        )
    return rows_in(prompts)
