"""Optimizers and parameter groups. An optimizer is one file, and its import here registers it. Imports no torch."""

from pretrain_engine.optim import choice, groups  # noqa: F401

# isort: split
from pretrain_engine.optim import adamw, muon, qk_clip, sgd  # noqa: F401
