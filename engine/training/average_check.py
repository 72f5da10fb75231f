"""Holds the inputs of `average` against their evidence, which says nothing about their mean."""

from pathlib import Path

from pretrain_engine.checkpoints.evidence import Evidence
from pretrain_engine.checkpoints.metadata import CheckpointMetadata
from pretrain_engine.config.errors import ConfigError, Problem
from pretrain_engine.runtime.provider_calls import Providers
from pretrain_engine.training.scoring import lack_of_memory, on_a_cpu, scorer


def contradiction(providers: Providers, checkpoint: Path) -> str | None:
    """How the model that the checkpoint's keywords describe differs from the one that trained."""
    saved = CheckpointMetadata.read(checkpoint)
    evidence = Evidence.of(saved.model)
    if evidence is None:
        return None
    lack = lack_of_memory(saved)
    if lack:
        raise ConfigError(
            Problem(
                f"To see whether its run's own code changed the model of {checkpoint}, `average` {lack}.",
                "Use a machine with more memory. If no hook of yours changes what the model computes, pass --no-check.",
            )
        )
    with scorer(providers, on_cpu=True) as job:
        keywords = on_a_cpu(saved, len(evidence.losses))
        return job.contradiction(evidence, job.check(str(checkpoint), keywords, any_tokenizer=True))
