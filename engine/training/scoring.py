"""A checkpoint's model outside a run: without gradients, an optimizer, logs or a save folder."""

import argparse
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

from pretrain_engine.checkpoints import compatibility, saved_model
from pretrain_engine.checkpoints.evidence import Evidence, not_the_model
from pretrain_engine.checkpoints.source import CheckpointSource, find_source
from pretrain_engine.config.errors import ConfigError, Problem
from pretrain_engine.config.keywords import Settings
from pretrain_engine.config.layout_checks import layout_problems
from pretrain_engine.config.model_keywords import is_model_keyword
from pretrain_engine.config.resolve import Request
from pretrain_engine.kernels.backend import running_kernels
from pretrain_engine.kernels.selection import select
from pretrain_engine.runtime.chunks import Chunks
from pretrain_engine.runtime.device import Device, claimed_device, device_problems, with_device_defaults
from pretrain_engine.runtime.failures import failing_together
from pretrain_engine.runtime.output import MegatronOutput
from pretrain_engine.runtime.provider_calls import Providers
from pretrain_engine.runtime.ranks import Ranks, SharedConfigError, join
from pretrain_engine.runtime.session import megatron_started
from pretrain_engine.training import probing, resuming
from pretrain_engine.training.architecture import read_architecture
from pretrain_engine.training.inherited_config import contradictions, inherited_config
from pretrain_engine.training.model import chunk_builder
from pretrain_engine.training.preflight import PreflightResult, identity_beside, tokenizer_folder, tokenizer_of


@dataclass(frozen=True)
class Loaded:
    chunks: Chunks
    settings: Settings
    args: argparse.Namespace
    notes: list[str]


@dataclass(frozen=True)
class Scorer:
    """Every rank must call its methods."""

    providers: Providers
    device: Device
    ranks: Ranks
    output: MegatronOutput

    def clear(self, checkpoint: str, keywords: Mapping[str, Any], *, any_tokenizer: bool = False) -> PreflightResult:
        """`keywords` come before the checkpoint's own."""
        micro_batch = keywords.get("micro_batch_size", 1)
        one_step = {
            "micro_batch_size": micro_batch,
            "global_batch_size": micro_batch * self.ranks.world_size
            if isinstance(micro_batch, int) and micro_batch > 0
            else 1,
            "train_iters": 1,
            "perform_initialization": False,
            "pretrained_checkpoint": checkpoint,
        }
        with self.ranks.checked_together():
            request = Request(one_step | dict(keywords))
        source = find_source(request, self.ranks)
        assert source
        with self.ranks.checked_together() as problems:
            if source.saved and (foreign := saved_model.beyond_keywords(source.saved)):
                raise ConfigError(
                    Problem(
                        f"The model of {source.folder} has {', '.join(foreign)}, which only its own provider builds.",
                        "Score it in a run with that provider.",
                    )
                )
            inherited = inherited_config(source, request)
            settings = with_device_defaults(request.settings(inherited.keywords), self.device)
            tokenizer = tokenizer_of(settings, inherited)
            problems += [*layout_problems(settings, self.ranks.world_size), *device_problems(settings, self.device)]
            if not any_tokenizer:
                problems += compatibility.model_problems(source, settings, identity_beside(source, tokenizer))
            problems += contradictions(source, inherited, settings, tokenizer)
        return PreflightResult(replace(settings, num_workers=0), tokenizer, source, inherited)

    def require_the_trained_model(self, checked: PreflightResult) -> None:
        """Where the checkpoint has evidence of it. Keywords that change the model are set aside for this."""
        source = checked.source
        evidence = Evidence.of(source.saved.model) if source and source.saved else None
        if not (source and evidence):
            return
        s = checked.settings
        given = {name: value for name, value in s.as_keywords().items() if name in s.explicit}
        unchanged = {name: value for name, value in given.items() if not is_model_keyword(name)}
        with self.loaded(self.clear(str(source.folder), unchanged)) as model:
            contradiction = probing.contradiction(evidence, model.chunks, model.settings, self.ranks)
        if contradiction:
            raise SharedConfigError(
                Problem(f"{not_the_model(source.folder, contradiction)}", "Score it in a run with that code.")
            )

    @contextmanager
    def loaded(self, checked: PreflightResult) -> Iterator[Loaded]:
        source = checked.source
        assert isinstance(source, CheckpointSource)
        untuned = replace(checked.settings, gemm_tuning=False)
        kernels = select(untuned, self.device, self.ranks, checked.tokenizer_size, None)
        s, device = kernels.settings, kernels.device
        with kernels.applied(), ExitStack() as stack:
            importer = resuming.importer_of(checked.inherited, self.ranks)
            folder = stack.enter_context(tokenizer_folder(checked.tokenizer))
            args = stack.enter_context(megatron_started(s, device, self.ranks, self.output, folder))
            stack.enter_context(running_kernels(s, device))
            with self.output.captured():
                build = chunk_builder(self.providers, s, args, device, self.output)
                chunks = Chunks.for_scoring(build, self.providers.forward_step)
                stack.callback(chunks.close)
                architecture = read_architecture(chunks, s, args, self.ranks)
                notes = resuming.load_weights(source, importer, chunks, architecture, self.ranks)
            yield Loaded(chunks, s, args, [*kernels.notes, *notes])


@contextmanager
def scorer(providers: Providers, *, on_cpu: bool = False) -> Iterator[Scorer]:
    with claimed_device(on_cpu=on_cpu) as device:
        ranks = join(device, None, Settings.distributed_timeout_minutes)
        with failing_together(ranks), MegatronOutput() as output:
            yield Scorer(providers, device, ranks, output)
