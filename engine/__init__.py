"""Pretrain language models on Megatron Core, with one script for a laptop and a cluster."""

import os

from pretrain_engine.callbacks.base import Callback
from pretrain_engine.config.errors import ConfigError, TrainingError
from pretrain_engine.launch.handle import RunHandle
from pretrain_engine.pretrain import ModelType, PretrainEngine
from pretrain_engine.rl.engine import GSPOEngine
from pretrain_engine.rl.rewards import Sample
from pretrain_engine.runtime.output import hide_optional_package_warnings
from pretrain_engine.serving.endpoint import Endpoint

# Here, and not in run(): a script with providers of its own imports Megatron at its top.
hide_optional_package_warnings()
# Megatron needs this for tp and cp before Blackwell. CUDA reads it once, and that import starts CUDA.
os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")

__all__ = [
    "Callback",
    "ConfigError",
    "Endpoint",
    "GSPOEngine",
    "ModelType",
    "PretrainEngine",
    "RunHandle",
    "Sample",
    "TrainingError",
]
