"""SGD with momentum."""

from dataclasses import dataclass
from typing import Any

from pretrain_engine.config import value_types
from pretrain_engine.config.keywords import Settings
from pretrain_engine.config.table import conditions as c
from pretrain_engine.config.table.rows import training
from pretrain_engine.models.spec import ModelSpec
from pretrain_engine.optim.base import OptimizerKind, Setup, register

_SGD = c.setting("optimizer", "sgd", is_required=True)
_ROWS = {"sgd_momentum": training(0.5, when=_SGD, range=value_types.Probability)}


@register
@dataclass(frozen=True, kw_only=True)
class Sgd(OptimizerKind):
    name = "sgd"
    rows = _ROWS
    stand_in = "sgd"

    def state_bytes(self, s: Settings, model: ModelSpec) -> float:
        return 4

    def build(self, setup: Setup) -> Any:
        return setup.stand_in
