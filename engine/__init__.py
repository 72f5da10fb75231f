"""Pretrain language models on Megatron Core, with one script for a laptop and a cluster."""

from pretrain_engine.config.errors import ConfigError
from pretrain_engine.pretrain import ModelType, PretrainEngine
from pretrain_engine.runtime.output import hide_optional_package_warnings

# Here, and not in run(): a script with providers of its own imports Megatron at its top.
hide_optional_package_warnings()

__all__ = ["ConfigError", "ModelType", "PretrainEngine"]
