"""The norms before each block and after the last layer."""

from dataclasses import dataclass
from typing import Self

from pretrain_engine.config import value_types
from pretrain_engine.config.table.rows import model
from pretrain_engine.models.part import Execution, Model, Part, Shapes, register

_ROWS = {
    "normalization": model("LayerNorm"),
    "layernorm_epsilon": model(1e-3, range=value_types.Positive),
    "layernorm_zero_centered_gamma": model(True, beside={"rmsnorm_weight_decay_mult": 1.0}),
}


@register
@dataclass(frozen=True)
class Norm(Part):
    width: int
    has_bias: bool  # LayerNorm has, and RMSNorm has not

    rows = _ROWS
    locked = ("normalization", "layernorm_zero_centered_gamma")
    config_fields = ("normalization", "layernorm_epsilon", "layernorm_zero_centered_gamma")

    @classmethod
    def of(cls, keywords: Model, width: int) -> Self:
        return cls(width, has_bias=keywords["normalization"] == "LayerNorm")

    def shapes(self) -> Shapes:
        names = ["weight", "bias"] if self.has_bias else ["weight"]
        return dict.fromkeys(names, (self.width,))

    def kept_bytes(self, run: Execution) -> float:
        """Its input, and its output as the next linear layer's input."""
        kept = run.element_bytes * run.sequence_share
        if "layernorm" not in run.recomputed:
            # The engine's own GEMMs keep their input gathered. Megatron's and TE's gather it again.
            is_gathered = not run.uses_te and (run.in_fp8 or not run.is_gpu)
            kept += run.gemm_input_bytes * (1 if is_gathered else run.sequence_share)
        return self.width * kept
