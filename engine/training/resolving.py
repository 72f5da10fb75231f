"""The first step of the start-up: the user's keywords, completed by the checkpoint that the run starts from.

`plan` and `check` stop here, so it imports no torch unless a checkpoint of another program's needs that.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pretrain_engine.checkpoints.metadata import TOKENIZER_FOLDER, CheckpointMetadata
from pretrain_engine.checkpoints.source import CheckpointSource, likely_past, likely_source
from pretrain_engine.config.errors import ConfigError, Problem
from pretrain_engine.config.inheriting import TOKENIZER_KEYWORDS
from pretrain_engine.config.keywords import Settings
from pretrain_engine.config.resolve import Request
from pretrain_engine.config.stage_checks import the_past_is_unchanged
from pretrain_engine.config.stages import CONTEXT
from pretrain_engine.config.timeline import Past
from pretrain_engine.data.tokenizer import Tokenizer, load_tokenizer
from pretrain_engine.models import activation
from pretrain_engine.models import facts as model_facts
from pretrain_engine.models.keywords import changes_a_tensor, complete, differing, of_the_model
from pretrain_engine.optim.muon import SPLIT_OF_EARLIER_RELEASES
from pretrain_engine.planning.sources import vocabulary_of

if TYPE_CHECKING:
    from pretrain_engine.hf.published import Published

_USUAL_SEQUENCE = 4096  # a published model's context is often far beyond what it was mostly trained on


@dataclass(frozen=True)
class InheritedConfig:
    keywords: dict[str, Any] = field(default_factory=dict)
    published: "Published | None" = None
    provenance: dict[str, Any] | None = None
    tokenizer_copy: str | None = None  # in the checkpoint
    tokenizer_keywords: dict[str, Any] = field(default_factory=dict)  # that made that copy

    def has_copy_for(self, s: Settings) -> bool:
        """Whether the copy stands for the run's tokenizer. A hub that is down, or has changed, then does no harm."""
        if not self.tokenizer_copy or "tokenizer_model" in s.inherited:
            return bool(self.tokenizer_copy)
        now = s.as_keywords()
        is_the_same = all(now.get(name) == value for name, value in self.tokenizer_keywords.items())
        return is_the_same and not Path(str(s.tokenizer_model)).expanduser().exists()


@dataclass(frozen=True)
class ResolvedRun:
    stages: list[Settings]
    source: CheckpointSource | None
    inherited: InheritedConfig
    # Why the checkpoint cannot be used. The keywords then stand alone, so that their own mistakes show too.
    source_problems: Sequence[Problem] = ()

    @property
    def settings(self) -> Settings:
        """Of the stage that the run is in."""
        timeline = self.stages[0].timeline
        return self.stages[timeline.stage_after(timeline.past.at.iteration).number]


def resolve(request: Request, find: Callable[[], CheckpointSource | None]) -> ResolvedRun:
    """`find` looks for the checkpoint: with all ranks in a job, and alone for a plan."""
    try:
        source = find()
        inherited = inherited_config(source, request)
    except ConfigError as source_error:
        try:
            return ResolvedRun(request.stages(), None, InheritedConfig(), source_error.details)
        except ConfigError as error:
            has_its_own_shape = request.given.keys() & {"preset", "num_layers"}
            further = error.details if has_its_own_shape else []  # else they lack only what it would have given
            raise ConfigError(*source_error.details, *further) from None
    return ResolvedRun(request.stages(inherited.keywords, source.past if source else Past()), source, inherited)


def resolve_for_a_plan(request: Request) -> tuple[list[Settings], int, list[str]]:
    """Each stage's settings, the vocabulary's size, and notes on what was assumed. Checkpoints are not verified."""
    resolved = resolve(request, lambda: likely_source(request) if request.inherits else None)
    # The checkpoint may lie on the cluster.
    notes = [f"The shape is that of the keywords alone. {problem}" for problem in resolved.source_problems]
    notes += map(str, request.problems_of(the_past_is_unchanged, past=likely_past(request)))
    return resolved.stages, vocabulary_of(resolved.settings, resolved.inherited.tokenizer_copy, notes), notes


def inherited_config(source: CheckpointSource | None, request: Request) -> InheritedConfig:
    """A run that started from a checkpoint inherits from its own once it has one, so the first may be gone."""
    if source is None:
        return InheritedConfig()
    if source.published:
        return _of_a_published_model(source.published)
    if source.saved:
        return _of_our_checkpoint(source, source.saved, request)
    if not request.inherits:  # it lies in `save`, and later starts will have the keywords alone too
        return InheritedConfig()
    from pretrain_engine.checkpoints import megatron_args  # slow to import, and a plan seldom needs it

    return InheritedConfig(megatron_args.keywords_of(source.folder))


def _of_a_published_model(name: str) -> InheritedConfig:
    from pretrain_engine.hf.published import Published  # the same

    published = Published(name)
    keywords = published.model | published.family.advised
    if keywords.get("mtp_num_layers"):  # as with the balancing losses, its weight is the user's to set
        keywords["mtp_loss_scaling_factor"] = 0.0
    keywords["seq_length"] = min(published.model["max_position_embeddings"], _USUAL_SEQUENCE)
    if published.tokenizer:
        keywords["tokenizer_model"] = published.tokenizer
    return InheritedConfig(keywords, published, published.provenance)


def _of_our_checkpoint(source: CheckpointSource, saved: CheckpointMetadata, request: Request) -> InheritedConfig:
    _require_its_activation(source, saved, request)
    provenance = saved.model.get(model_facts.PROVENANCE)
    copy = str(source.folder / TOKENIZER_FOLDER) if saved.tokenizer else None
    made_by = {name: saved.keywords.get(name) for name in ("tokenizer_model", "special_tokens", "chat_template")}
    of_the_optimizer = _of_its_optimizer(saved) if source.continued else {}
    if not request.inherits:
        return InheritedConfig(of_the_optimizer, None, provenance, copy, made_by)
    if request.own_model:
        keywords = of_the_model(saved.keywords)
    else:
        keywords = model_facts.for_the_built_in_provider(saved)
    keywords.pop("activation", None)
    carried = ("seq_length", "moe_router_dtype", *TOKENIZER_KEYWORDS)
    keywords |= {name: saved.keywords[name] for name in carried if saved.keywords.get(name)}
    if "mtp_loss_scaling_factor" in saved.keywords:  # or modules that were only carried along would start to train
        keywords["mtp_loss_scaling_factor"] = saved.keywords["mtp_loss_scaling_factor"]
    if saved.keywords.get("moe_router_load_balancing_type") == "sinkhorn":  # the one kind that changes the routing
        keywords["moe_router_load_balancing_type"] = "sinkhorn"
    if source.continued and request.value("stages") and "context" in saved.counters:  # its stage's own do not last
        keywords = {name: value for name, value in keywords.items() if name not in CONTEXT} | saved.counters["context"]
    if copy and source.keyword != "save":
        keywords["tokenizer_model"] = copy
    return InheritedConfig(keywords | of_the_optimizer, None, provenance, copy, made_by)


def _of_its_optimizer(saved: CheckpointMetadata) -> dict[str, Any]:
    """A run that an earlier release began goes on with that release's Muon."""
    split = saved.keywords.get("muon_split", SPLIT_OF_EARLIER_RELEASES)
    return {"muon_split": split} if saved.keywords["optimizer"] == "muon" and split else {}


def _require_its_activation(source: CheckpointSource, saved: CheckpointMetadata, request: Request) -> None:
    """It is not inherited, since opening a checkpoint must never run code."""
    path = saved.keywords.get("activation")
    if path and not any(request.given.get(name) for name in ("activation", *activation.BUILT_IN)):
        cause = f"{source.folder} was trained with activation={path!r}, and a checkpoint never imports code by itself."
        raise ConfigError(Problem(cause, "Give that keyword again.", keywords=["activation"]))


def contradictions(
    source: CheckpointSource, inherited: InheritedConfig, s: Settings, tokenizer: Tokenizer | None
) -> Iterator[Problem]:
    """Where the keywords do not fit a model that another program wrote."""
    if source.saved or "num_layers" not in inherited.keywords:
        return
    theirs = complete(inherited.keywords)
    ours = complete(s.as_keywords())
    names = [name for name in differing(theirs, ours) if changes_a_tensor(name, theirs[name], ours[name])]
    if inherited.published and theirs["position_embedding_type"] == "learned_absolute":
        names += [name for name in ["max_position_embeddings"] if theirs[name] != ours[name]]
    if not inherited.published or s.add_tokens:  # of Megatron's, only the padded size is known
        names = [name for name in names if name != "vocab_size"]
    for name in [name for name in names if name in s.explicit] or names:
        yield Problem(
            f"{name}={ours[name]!r}, but {source.name} has {name}={theirs[name]!r}.",
            "Remove the keyword that sets it: the shape comes from the checkpoint.",
            keywords=[name],
        )
    own = inherited.published and inherited.published.tokenizer
    if tokenizer and own and own != tokenizer.name and not _extends(tokenizer, own):
        yield Problem(
            f"The tokenizer {tokenizer.name} gives other ids than that of {source.name}.", "Remove tokenizer_model."
        )


def _extends(tokenizer: Tokenizer, other: str) -> bool:
    try:
        return bool(load_tokenizer(other).backend.get_vocab().items() <= tokenizer.backend.get_vocab().items())
    except ConfigError:  # which may be why the user has named one
        return True


def notes_on(inherited: InheritedConfig, s: Settings) -> Iterator[str]:
    untaken = inherited.published.settings_not_taken() if inherited.published else ()
    settings = [f"{spelt} ({keyword})" for spelt, keyword in untaken if keyword not in s.explicit]
    if settings:
        yield f"Its settings for training are not taken over. Their keywords here: {', '.join(settings)}."
