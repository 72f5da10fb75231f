"""A pipeline stage that a provider has built, and the pieces from which its layers get their new modules."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.models.backends import get_backend
from megatron.core.transformer.transformer_layer import TransformerLayer

from pretrain_engine.config.errors import ConfigError, Problem
from pretrain_engine.config.keywords import Settings
from pretrain_engine.kernels.linear import linear
from pretrain_engine.kernels.norm import Norm
from pretrain_engine.models.layer import Layer
from pretrain_engine.models.part import Model
from pretrain_engine.models.spec import ModelSpec


class ReplicatedLinear(torch.nn.Module):
    """A matrix that every tp rank holds whole, for one that is too narrow to be worth splitting. It is never FP8."""

    def __init__(self, config: Any, inputs: int, outputs: int) -> None:
        super().__init__()
        values = torch.empty(outputs, inputs, dtype=config.params_dtype, device=torch.cuda.current_device())
        self.weight = replicated(values, config)
        if config.perform_initialization:
            config.init_method(self.weight)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return linear(x, self.weight)


def replicated(values: torch.Tensor, config: Any) -> torch.nn.Parameter:
    """For a parameter that acts on the residual stream. Under sp each rank sees part of it, so gradients are summed."""
    parameter = torch.nn.Parameter(values)
    vars(parameter)["sequence_parallel"] = config.sequence_parallel
    return parameter


def for_own_heads(x: torch.Tensor, config: Any, tp_group: Any) -> torch.Tensor:
    """Takes a tensor from the residual stream to the heads, where each tp rank gives part of its gradient."""
    if config.sequence_parallel:
        x = tensor_parallel.gather_from_sequence_parallel_region(x, group=tp_group)
    else:
        x = tensor_parallel.copy_to_tensor_model_parallel_region(x, group=tp_group)
    return x


def refuse_packed_form(packed_seq_params: Any, keyword: str) -> None:
    if packed_seq_params is not None:
        cause = f"With {keyword}, the model takes no packed_seq_params."
        fix = "Use reset_attention_mask=True, and pass the model `get_batch`'s mask."
        raise ConfigError(Problem(cause, fix, keywords=[keyword]))


@dataclass(frozen=True)
class Stage:
    """Use it inside the run's kernel set."""

    built: Any
    settings: Settings
    keywords: Model  # complete
    spec: ModelSpec

    @property
    def config(self) -> Any:
        return self.built.config

    @property
    def groups(self) -> Any:
        return self.built.pg_collection

    @property
    def backend(self) -> Any:
        return get_backend(self.settings.transformer_impl)

    def layers(self) -> Iterator[tuple[Any, Layer]]:
        """Each module, with what the spec says of it."""
        for module in list(self.built.modules()):
            if isinstance(module, TransformerLayer):
                yield module, self.spec.layers[module.layer_number - 1]

    def norm(self, width: int, eps: float | None = None) -> Norm:
        return Norm(self.config, width, eps or self.config.layernorm_epsilon)

    def column_linear(self, inputs: int, outputs: int, **options: Any) -> Any:
        """tp splits its outputs."""
        usual = {"bias": False, "skip_bias_add": False, "gather_output": False, "init_method": self.config.init_method}
        return self._linear(self.backend.column_parallel_linear(), inputs, outputs, usual | options)

    def row_linear(self, inputs: int, outputs: int, *, bias: bool = False) -> Any:
        """tp splits its inputs."""
        options = {"bias": bias, "skip_bias_add": True, "input_is_parallel": True}
        options["init_method"] = self.config.output_layer_init_method
        return self._linear(self.backend.row_parallel_linear(), inputs, outputs, options)

    def _linear(self, kind: Any, inputs: int, outputs: int, options: dict[str, Any]) -> Any:
        return kind(inputs, outputs, config=self.config, is_expert=False, tp_group=self.groups.tp, **options)
