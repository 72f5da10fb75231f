"""A checkpoint's model outside a run: the same start-up, without gradients, an optimizer, logs or a save folder."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from pretrain_engine.checkpoints.evidence import Evidence, not_the_model
from pretrain_engine.config.errors import Problem
from pretrain_engine.config.keywords import Settings
from pretrain_engine.config.resolve import Request
from pretrain_engine.config.table import is_model_keyword
from pretrain_engine.models.facts import beyond_keywords
from pretrain_engine.runtime.chunks import Chunks
from pretrain_engine.runtime.failures import failing_together
from pretrain_engine.runtime.provider_calls import Providers
from pretrain_engine.runtime.ranks import Ranks, SharedConfigError
from pretrain_engine.training import probing, startup
from pretrain_engine.training.preflight import PreflightResult, preflight
from pretrain_engine.training.startup import LoadedRun, Process


@dataclass(frozen=True)
class Scorer:
    """Every rank must call its methods."""

    process: Process

    @property
    def ranks(self) -> Ranks:
        return self.process.ranks

    def check(self, checkpoint: str, keywords: Mapping[str, Any], *, any_tokenizer: bool = False) -> PreflightResult:
        """`keywords` come before the checkpoint's own."""
        micro_batch = keywords.get("micro_batch_size", 1)
        is_usable = isinstance(micro_batch, int) and micro_batch > 0  # else that is the one mistake to report
        one_step = {
            "micro_batch_size": micro_batch,
            "global_batch_size": micro_batch * self.ranks.world_size if is_usable else 1,
            "train_iters": 1,
            "perform_initialization": False,
            "pretrained_checkpoint": checkpoint,
            "gemm_tuning": False,
            "num_workers": 0,
        }
        with self.ranks.checked_together():
            request = Request(one_step | dict(keywords))
        resolved = startup.resolve(request, self.ranks)
        return preflight(resolved, self.process.device, self.ranks, [_is_buildable], any_tokenizer=any_tokenizer)

    def require_the_trained_model(self, checked: PreflightResult) -> None:
        """Where the checkpoint has evidence of it. Keywords that change the model are set aside for this."""
        source = checked.source
        evidence = Evidence.of(source.saved.model) if source and source.saved else None
        if not (source and evidence):
            return
        s = checked.settings
        # A checkpoint does not pass on its own activation, so that stays.
        kept = [name for name in s.explicit if name == "activation" or not is_model_keyword(name)]
        with self.loaded(self.check(str(source.folder), {name: s.value(name) for name in kept})) as run:
            contradiction = probing.contradiction(evidence, run.model, run.started.settings, self.ranks)
        if contradiction:
            cause = not_the_model(source.folder, contradiction)
            raise SharedConfigError(Problem(cause, "Score it in a run with that code."))

    @contextmanager
    def loaded(self, checked: PreflightResult) -> Iterator[LoadedRun[Chunks]]:
        with ExitStack() as stack:
            started = startup.start(checked, self.process, stack)
            yield startup.load(startup.build_for_scoring(started, stack))


def _is_buildable(checked: PreflightResult) -> Iterator[Problem]:
    source = checked.source
    foreign = beyond_keywords(source.saved.model) if source and source.saved else []
    if source and foreign:
        cause = f"The model of {source.folder} has {', '.join(foreign)}, which only its own provider builds."
        yield Problem(cause, "Score it in a run with that provider.")


@contextmanager
def scorer(providers: Providers, *, on_cpu: bool = False) -> Iterator[Scorer]:
    timeout = Settings.distributed_timeout_minutes
    with startup.joined(providers, None, timeout, on_cpu=on_cpu) as process, failing_together(process.ranks):
        yield Scorer(process)
