"""Resolves a run for a plan: in one process, without verifying checkpoints, and where it can without torch."""

from pretrain_engine.checkpoints.source import likely_source
from pretrain_engine.config.errors import ConfigError, Problem
from pretrain_engine.config.keywords import Settings
from pretrain_engine.config.resolve import Request
from pretrain_engine.planning.plan import Plan, make_plan
from pretrain_engine.planning.sources import vocabulary_of
from pretrain_engine.training.inherited_config import InheritedConfig, inherited_config


def plan_of(request: Request, devices: int | None, device: str | float) -> Plan:
    if devices is not None and (not isinstance(devices, int) or devices < 1):
        raise ConfigError(Problem(f"devices={devices!r} is not valid.", "Give their number, and the kind as `device`."))
    notes: list[str] = []
    return make_plan(*resolved(request, notes), devices, device, notes)


def resolved(request: Request, notes: list[str]) -> tuple[Settings, int]:
    """The settings, and the vocabulary's size. It adds to `notes` what it has had to assume."""
    inherited = InheritedConfig()
    try:
        if request.inherits:
            inherited = inherited_config(likely_source(request), request)
    except ConfigError as error:  # it may lie on the cluster
        if not request.given.keys() & {"preset", "num_layers"}:
            raise
        notes += [f"The shape is that of the keywords alone. {problem}" for problem in error.details]
    settings = request.settings(inherited.keywords)
    return settings, vocabulary_of(settings, inherited.tokenizer_copy, notes)
