"""What every part of a model states, and the register of parts."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from pretrain_engine.config import registry
from pretrain_engine.config.errors import Problem
from pretrain_engine.config.flag_policy import matches
from pretrain_engine.config.keywords import Settings
from pretrain_engine.config.table.rows import Effect, Row, default_of

type Model = dict[str, Any]  # the keywords that say which function a model computes
type Shapes = dict[str, tuple[int, ...]]  # of whole parameters, by their names


@dataclass(frozen=True, kw_only=True)
class Execution:
    """How a device runs a layer, as far as that decides what it keeps for the backward pass."""

    is_gpu: bool
    uses_te: bool
    in_fp8: bool
    element_bytes: int  # of a weight or an activation
    seq_length: int
    tp: int
    cp: int
    expert_tp: int
    sequence_share: float  # of the tokens, in the parts that sequence parallelism splits
    recomputed: Sequence[str]  # Megatron's `recompute_modules`
    attention_dropout: bool
    hidden_dropout: bool

    @property
    def gemm_input_bytes(self) -> int:
        """Of each number that a linear layer keeps of its input. A CPU only emulates FP8."""
        return 1 if self.in_fp8 and self.is_gpu else self.element_bytes


class Part:
    """A part of a model. The class says which keywords it reads, and an instance what it costs with their values."""

    rows: ClassVar[Mapping[str, Row]] = {}  # its keywords, and what each changes
    when_unset: ClassVar[Mapping[str, Any]] = {}  # the values that take effect for keywords that default to None
    locked: ClassVar[Sequence[str]] = ()  # the keywords that decide its tensors, which a checkpoint therefore locks
    config_fields: ClassVar[Sequence[str]] = ()  # those of Megatron's config that change what it computes
    checks: ClassVar[Sequence[registry.Check]] = ()
    layout_checks: ClassVar[Sequence[registry.Check]] = ()  # which a search for a layout asks too

    @staticmethod
    def settle(keywords: Model) -> None:
        """Gives its keywords the values that take effect, in place, so that two models can be compared."""

    @staticmethod
    def megatron_args(s: Settings) -> dict[str, Any]:
        """The args that have Megatron build its modules, where they differ from the keywords."""
        return {}

    @staticmethod
    def override(built: Any, s: Settings, keywords: Model) -> None:
        """Changes what Megatron's args cannot say. `built` is a stage of any provider's model."""

    def shapes(self) -> Shapes:
        return {}

    @property
    def parameters(self) -> int:
        return sum(map(math.prod, self.shapes().values()))

    def multiply_adds(self, seq_length: int) -> int:
        """Of one token's forward pass, in matrix products."""
        return 0

    def kept_bytes(self, run: Execution) -> float:
        """What one device keeps of one token for the backward pass."""
        return 0

    def is_split(self, name: str) -> bool:
        """Whether tp splits that parameter of its own. Otherwise every rank holds all of it."""
        return "layernorm" not in name


# These take Megatron's layers apart, or size buffers by them, and so know nothing of a module that we have put there.
FOR_STOCK_LAYERS = ("cuda_graph_impl", "overlap_moe_expert_parallel_comm", "tp_comm_overlap", "fp8_param_gather")

PARTS: list[type[Part]] = []
DEFAULTS: Model = {}  # of every keyword of the model


def register[T: type[Part]](part: T) -> T:
    PARTS.append(part)
    registry.add(rows=part.rows, checks=part.checks, layout_checks=part.layout_checks)
    for name, row in part.rows.items():
        if row.effect is Effect.MODEL:
            DEFAULTS[name] = part.when_unset.get(name, default_of(name))
    return part


def reset(keywords: Model, patterns: str) -> None:
    """Gives the keywords that nothing reads their defaults, so that they make no difference between two models."""
    for name, default in DEFAULTS.items():
        if matches(name, patterns):
            keywords[name] = default


def excluded(s: Settings, what: str, names: Iterable[str]) -> Iterator[Problem]:
    """For each of those keywords that the run sets. `what`, as `name=value`, is what they cannot go with."""
    for name in names:
        if s.value(name) not in (None, default_of(name)):
            cause = f"{name}={s.value(name)!r} cannot go with {what}."
            yield Problem(cause, "Remove one of them.", keywords=[name, what.partition("=")[0]])


def linear(name: str, inputs: int, outputs: int, *, has_bias: bool) -> Shapes:
    shapes: Shapes = {f"{name}.weight": (outputs, inputs)}
    if has_bias:
        shapes[f"{name}.bias"] = (outputs,)
    return shapes


def prefixed(prefix: str, shapes: Shapes) -> Shapes:
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}
