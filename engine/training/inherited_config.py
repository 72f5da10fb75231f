"""What a run takes from the checkpoint that it starts from, beside the weights."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pretrain_engine.checkpoints import saved_model
from pretrain_engine.checkpoints.metadata import TOKENIZER_FOLDER
from pretrain_engine.checkpoints.source import CheckpointSource
from pretrain_engine.config.errors import ConfigError, Problem
from pretrain_engine.config.inheriting import TOKENIZER_KEYWORDS
from pretrain_engine.config.keywords import Settings
from pretrain_engine.config.model_keywords import changes_a_tensor, complete, differing, of_the_model
from pretrain_engine.config.resolve import Request
from pretrain_engine.data.tokenizer import Tokenizer, load_tokenizer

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


def inherited_config(source: CheckpointSource | None, request: Request) -> InheritedConfig:
    """A run that started from a checkpoint inherits from its own once it has one, so the first may be gone."""
    if source is None:
        return InheritedConfig()
    if source.published:  # these imports are slow, and a plan seldom needs them
        from pretrain_engine.hf.published import Published

        published = Published(source.published)
        further = {"seq_length": min(published.model["max_position_embeddings"], _USUAL_SEQUENCE)}
        if published.tokenizer:
            further["tokenizer_model"] = published.tokenizer
        return InheritedConfig(published.model | published.family.advised | further, published, published.provenance)
    if not (saved := source.saved):
        from pretrain_engine.checkpoints import megatron_args

        return InheritedConfig(megatron_args.keywords_of(source.folder))
    provenance = saved.model.get(saved_model.PROVENANCE)
    copy = str(source.folder / TOKENIZER_FOLDER) if saved.tokenizer else None
    made_by = {name: saved.keywords.get(name) for name in ("tokenizer_model", "special_tokens", "chat_template")}
    if not request.inherits:
        return InheritedConfig({}, None, provenance, copy, made_by)
    keywords = of_the_model(saved.keywords) if request.own_model else saved_model.for_the_built_in_provider(saved)
    carried = ("seq_length", "moe_router_dtype", *TOKENIZER_KEYWORDS)
    keywords |= {name: saved.keywords[name] for name in carried if saved.keywords.get(name)}
    if saved.keywords.get("moe_router_load_balancing_type") == "sinkhorn":  # the one kind that changes the routing
        keywords["moe_router_load_balancing_type"] = "sinkhorn"
    if copy and source.keyword != "save":
        keywords["tokenizer_model"] = copy
    return InheritedConfig(keywords, None, provenance, copy, made_by)


def contradictions(
    source: CheckpointSource, inherited: InheritedConfig, s: Settings, tokenizer: Tokenizer | None
) -> Iterator[Problem]:
    """Where the keywords do not fit a model that another program wrote."""
    if source.saved or "num_layers" not in inherited.keywords:
        return
    theirs, ours = complete(inherited.keywords), complete(s.as_keywords())
    names = [name for name in differing(theirs, ours) if changes_a_tensor(name, theirs[name], ours[name])]
    if inherited.published and theirs["position_embedding_type"] == "learned_absolute":
        names += [name for name in ["max_position_embeddings"] if theirs[name] != ours[name]]
    if not inherited.published:  # of Megatron's, only the padded size is known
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
    if settings := [f"{spelt} ({keyword})" for spelt, keyword in untaken if keyword not in s.explicit]:
        yield f"Its settings for training are not taken over. Their keywords here: {', '.join(settings)}."
