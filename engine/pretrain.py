"""`PretrainEngine`: keywords in, result out."""

import time
from collections.abc import Callable, Sequence
from enum import Enum
from typing import TYPE_CHECKING, Any

from pretrain_engine.callbacks.base import Callback, checked_callbacks
from pretrain_engine.config.errors import collect_into, raise_if_any
from pretrain_engine.config.resolve import Request
from pretrain_engine.runtime.provider_calls import Providers

if TYPE_CHECKING:
    from pretrain_engine.training.position import Result


class ModelType(Enum):
    """Megatron's model type, without the import. Megatron's own is accepted too."""

    encoder_or_decoder = 1


class PretrainEngine:
    """One training run.

    The providers follow Megatron's signatures, and each defaults to the built-in GPT one. The
    keywords are in docs/keywords.md. The constructor only checks them: it raises one `ConfigError`
    that lists every mistake, and does not import torch.
    """

    def __init__(
        self,
        train_valid_test_datasets_provider: Callable[..., Any] | None = None,
        model_provider: Callable[..., Any] | None = None,
        model_type: Enum | None = ModelType.encoder_or_decoder,
        forward_step: Callable[..., Any] | None = None,
        *,
        callbacks: Sequence[Callback] | Callback | None = None,
        **keywords: Any,
    ) -> None:
        self._datasets = train_valid_test_datasets_provider
        self._model = model_provider
        self._forward_step = forward_step
        problems = [
            f"{name} must be a function, not {type(provider).__name__}. Pass the function without calling it."
            for name, provider in (
                ("train_valid_test_datasets_provider", self._datasets),
                ("model_provider", self._model),
                ("forward_step", self._forward_step),
            )
            if provider is not None and not callable(provider)
        ]
        if model_type is not None and getattr(model_type, "name", None) != "encoder_or_decoder":
            problems.append(f"model_type={model_type!r} is not valid. Use ModelType.encoder_or_decoder.")
        with collect_into(problems):
            self._callbacks = checked_callbacks(callbacks)
        with collect_into(problems):
            self._request = Request(keywords, own_model=_is_own(self._model), own_data=_is_own(self._datasets))
        raise_if_any(problems)

    def run(self) -> "Result":
        """Trains, from the newest checkpoint in `save` if there is one.

        Call it on every rank. It returns on every rank, with `.iteration`, `.loss`, `.checkpoint` and
        `.stopped_by`. Mistakes that only show with the job's processes, data and checkpoints raise
        `ConfigError` before any weight is allocated. A full disk and repeated NaNs raise `TrainingError`.
        """
        started = time.monotonic()

        from pretrain_engine.training.run import execute

        usual = built_in_providers()
        providers = Providers(
            datasets=self._datasets or usual.datasets,
            model=self._model or usual.model,
            forward_step=self._forward_step or usual.forward_step,
        )
        return execute(self._request, providers, self._callbacks, started)


def built_in_providers() -> Providers:
    from pretrain_engine import providers

    return Providers(
        datasets=providers.gpt_dataset_provider,
        model=providers.gpt_model_provider,
        forward_step=providers.gpt_forward_step,
    )


def _is_own(provider: object) -> bool:
    module = getattr(provider, "__module__", None) or ""
    return provider is not None and not module.startswith("pretrain_engine.providers")
