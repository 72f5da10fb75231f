"""`PretrainEngine`: keywords in, result out."""

import os
import time
from collections.abc import Callable, Sequence
from dataclasses import astuple
from enum import Enum
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from pretrain_engine.callbacks import by_name
from pretrain_engine.config import import_paths
from pretrain_engine.config.assignments import read_assignments
from pretrain_engine.config.checks import Check
from pretrain_engine.config.errors import Problem, collect_into, raise_if_any
from pretrain_engine.config.launch_options import LaunchOptions
from pretrain_engine.config.recipes import Recipe
from pretrain_engine.config.resolve import Request
from pretrain_engine.runtime import environment
from pretrain_engine.runtime.provider_calls import Providers

if TYPE_CHECKING:
    from pretrain_engine.evaluation.check import CheckResult
    from pretrain_engine.launch.handle import RunHandle
    from pretrain_engine.launch.submit import Launch
    from pretrain_engine.planning.plan import Plan
    from pretrain_engine.training.position import Result
    from pretrain_engine.training.run import BatchSourceFactory

type Provider = Callable[..., Any] | str | None  # text is an import path


class ModelType(Enum):
    """Megatron's model type, without the import. Megatron's own is accepted too."""

    encoder_or_decoder = 1


class PretrainEngine:
    """One training run.

    The providers follow Megatron's signatures, and each defaults to the built-in GPT one. The
    keywords are in docs/keywords.md. The constructor only checks them: it raises one `ConfigError`
    that lists every mistake, and does not import torch.
    """

    _KIND = "pretrain"  # a recipe's `engine`
    _own_checks: Sequence[Check] = ()

    def __init__(
        self,
        train_valid_test_datasets_provider: Provider = None,
        model_provider: Provider = None,
        model_type: Enum | str | None = ModelType.encoder_or_decoder,
        forward_step: Provider = None,
        *,
        callbacks: Sequence[by_name.Entry] | by_name.Entry | None = None,
        **keywords: Any,
    ) -> None:
        given = zip(
            import_paths.PROVIDERS, (train_valid_test_datasets_provider, model_provider, forward_step), strict=True
        )
        self._providers = {name: provider for name, provider in given if provider is not None}
        self._launch: dict[str, Any] = {}
        problems: list[Problem] = []
        for name, provider in self._providers.items():
            if isinstance(provider, str):
                problems += import_paths.problems(name, provider)
            elif not callable(provider):
                kind = type(provider).__name__
                problems.append(
                    Problem(f"{name} must be a function, not {kind}.", "Pass the function without calling it.")
                )
        if model_type is not None and getattr(model_type, "name", model_type) != "encoder_or_decoder":
            problems.append(
                Problem(
                    f"model_type={model_type!r} is not valid.",
                    "Use ModelType.encoder_or_decoder.",
                    keywords=["model_type"],
                )
            )
        with collect_into(problems):
            self._callbacks = by_name.checked_entries(callbacks)
        with collect_into(problems):
            own = {"own_model": _is_own(model_provider), "own_data": self._brings_its_data()}
            self._request = Request(keywords, **own, checks=self._own_checks)
        raise_if_any(problems)

    @classmethod
    def from_yaml(cls, path: str | os.PathLike[str], /, *assignments: str, **keywords: Any) -> Self:
        """The run of a recipe. `key=value` texts and keywords override it, and `launch={...}` keys of that section."""
        recipe, launch = Recipe.read(path), keywords.pop("launch", None) or {}
        recipe.override(read_assignments(assignments) | keywords | {f"launch.{key}": launch[key] for key in launch})
        return cls._of(recipe)

    @classmethod
    def _of(cls, recipe: Recipe) -> Self:
        with recipe.checked(cls._KIND) as keywords:
            problems: list[Problem] = []
            with collect_into(problems):
                engine = cls(**keywords)
            with collect_into(problems):
                LaunchOptions.read(recipe.launch)
            raise_if_any(problems)
        engine._launch = recipe.launch
        return engine

    def plan(self, devices: int | None = None, device: str | float = "h100") -> "Plan":
        """Sizes the run without a GPU. Given `devices`, or a `launch` section, it lists the layouts that fit."""
        from pretrain_engine.training.plan import plan_of

        if devices is None and self._launch.keys() & {"nodes", "devices"}:
            launch = launch_of(self)
            devices = launch.options.nodes * launch.devices
        return plan_of(self._request, devices, device)

    def check(self, nproc: int) -> "CheckResult":
        """Trains a few steps on `nproc` processes of this machine and on one, and compares them.

        The result has `.ok`, and `.differences` with each parameter's `.name` and likely `.cause`. It writes nothing
        into the run. Call it from plain Python, and not under torchrun.
        """
        import_paths.refuse_while_importing()
        from pretrain_engine.evaluation.check import check

        return check(self._request, self._references(), nproc)

    def launch(self, *, slurm: bool = False, **options: Any) -> "RunHandle":
        """Starts the run in the background, and returns at once. `options` are those of a recipe's `launch`."""
        import_paths.refuse_while_importing()
        return launch_of(self, slurm=slurm, **options).start()

    def run(self) -> "Result":
        """Trains, from the newest checkpoint in `save` if there is one.

        Call it on every rank. It returns on every rank, with `.iteration`, `.loss`, `.checkpoint` and
        `.stopped_by`. Mistakes that only show with the job's processes, data and checkpoints raise
        `ConfigError` before any weight is allocated. A full disk and repeated NaNs raise `TrainingError`.
        """
        started = time.monotonic()
        import_paths.refuse_while_importing()
        with environment.speed_variables(self._request.given):  # before torch is imported
            return self._run(started)

    def _run(self, started: float) -> "Result":
        from pretrain_engine.training.run import execute

        own = (
            import_paths.load(name, each) if isinstance(each := self._providers.get(name), str) else each
            for name in import_paths.PROVIDERS
        )
        usual = astuple(built_in_providers())
        providers = Providers(*(theirs or ours for theirs, ours in zip(own, usual, strict=True)))
        return execute(
            self._request, *self._feeding(providers), by_name.built(self._callbacks), self._references(), started
        )

    def _brings_its_data(self) -> bool:
        return _is_own(self._providers.get(import_paths.PROVIDERS[0]))

    def _feeding(self, providers: Providers) -> tuple[Providers, "BatchSourceFactory"]:
        """The run's providers, and what makes its batches."""
        from pretrain_engine.training.datasets import DatasetBatchSource

        return providers, partial(DatasetBatchSource, providers.datasets)

    def _launch_with(self, options: LaunchOptions, *, slurm: bool) -> "Launch":
        from pretrain_engine.launch.submit import Launch

        mistakes = [Problem("launch.rollout_devices is for GSPO.", "Remove it.")] * bool(options.rollout_devices)
        return Launch(self._request, self._references(), options, slurm, mistakes)

    def _references(self) -> dict[str, Any]:
        """The providers and the callbacks, as a recipe names them."""
        named: dict[str, Any] = {
            name: each if isinstance(each, str) else import_paths.path_of(each)
            for name, each in self._providers.items()
        }
        return named | ({"callbacks": list(map(by_name.named, self._callbacks))} if self._callbacks else {})


def launch_of(engine: PretrainEngine, *, slurm: bool = False, **options: Any) -> "Launch":
    return engine._launch_with(LaunchOptions.read(engine._launch | options), slurm=slurm)


def built_in_providers() -> Providers:
    from pretrain_engine import providers

    return Providers(
        datasets=providers.gpt_dataset_provider,
        model=providers.gpt_model_provider,
        forward_step=providers.gpt_forward_step,
    )


def _is_own(provider: object) -> bool:
    module = provider if isinstance(provider, str) else getattr(provider, "__module__", None) or ""
    return provider is not None and not module.startswith("pretrain_engine.providers")
