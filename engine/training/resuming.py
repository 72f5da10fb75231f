"""Starting from a checkpoint: a run that is already finished, loading, and taking over the save folder."""

from pathlib import Path
from typing import Any

from megatron.core.fp8_utils import is_float8tensor

from pretrain_engine.checkpoints import compatibility, folders, restore
from pretrain_engine.checkpoints.evidence import Evidence
from pretrain_engine.checkpoints.metadata import CheckpointMetadata
from pretrain_engine.checkpoints.retention import Ledger
from pretrain_engine.checkpoints.source import CheckpointSource
from pretrain_engine.checkpoints.spans import place_pieces
from pretrain_engine.config.keywords import Settings
from pretrain_engine.config.model_keywords import differing
from pretrain_engine.hf.importing import Importer
from pretrain_engine.runtime.chunks import Chunks
from pretrain_engine.runtime.ranks import Ranks
from pretrain_engine.runtime.shards import shards_of, tensor_entries
from pretrain_engine.runtime.trainer import Trainer
from pretrain_engine.training import probing
from pretrain_engine.training.architecture import Architecture
from pretrain_engine.training.inherited_config import InheritedConfig, notes_on
from pretrain_engine.training.position import Result
from pretrain_engine.training.preflight import PreflightResult

_STARTS = {
    "save": "Resuming from {}.",
    "load": "Branching from {}.",
    "pretrained_checkpoint": "The first weights are those of {}.",
}


def result_if_finished(checked: PreflightResult, ranks: Ranks) -> Result | None:
    source, settings = checked.source, checked.settings
    if not source or not (saved := source.continued) or saved.iteration < settings.train_iters:
        return None
    if ranks.is_first:
        for folder, damage in source.damaged.items():
            print(f"Warning: {folder} is damaged: {damage}.")
        if not source.damaged:  # a kill may have come between publishing and this
            folders.point_trackers_at(source.folder.parent, saved.iteration)
        length = "num_rollout" if "rollouts" in saved.data else "train_iters"
        print(f"{source.folder} already has {saved.iteration} steps. Raise {length} to go on.")
        if changes := compatibility.changes(saved, settings):
            print(f"Nothing was trained with {', '.join(changes)}. For a new run, change `save`.")
    ranks.barrier()
    return Result(saved.iteration, saved.loss, source.folder)


def importer_of(inherited: InheritedConfig, ranks: Ranks) -> Importer | None:
    """Downloads a published model's weights."""
    with ranks.checked_together():
        importer = Importer(inherited.published) if inherited.published else None
    return importer


def load_weights(
    source: CheckpointSource, importer: Importer | None, chunks: Chunks, architecture: Architecture, ranks: Ranks
) -> list[str]:
    """Into a model without an optimizer. Returns what there is to say of it."""
    if importer:
        return _import(importer, chunks, ranks)
    _check_fit(source, chunks, architecture, ranks)
    with ranks.checked_together():
        restore.restore_weights(source.folder, chunks)
    return []


def _check_fit(source: CheckpointSource, chunks: Chunks, architecture: Architecture, ranks: Ranks) -> None:
    with ranks.checked_together() as problems:
        problems += restore.mismatches(source, chunks, architecture.tensor_keys, architecture.facts.get("vocab_size"))


def _import(importer: Importer, chunks: Chunks, ranks: Ranks) -> list[str]:
    shards = [shard for model in chunks.models for entry in tensor_entries(model) for shard in shards_of(entry)]
    with ranks.checked_together():
        used = importer.stored_names(shards)
    used = used.union(*ranks.gather(used))
    with ranks.checked_together():
        notes = list(importer.left_out(used))
        importer.fill(shard for shard in shards if not is_float8tensor(shard.data))  # those follow their masters
    return notes


def load(
    checked: PreflightResult, importer: Importer | None, trainer: Trainer, architecture: Architecture, ranks: Ranks
) -> list[str]:
    """Loads the checkpoint that the run starts from, if it has one. Returns what the log should say of it."""
    if not (source := checked.source):
        return []
    s, notes = checked.settings, [_STARTS[source.keyword].format(source.name)]
    if importer:
        notes += [*notes_on(checked.inherited, s), *_import(importer, trainer, ranks)]
        trainer.optimizer.reload_model_params()
        for placed in place_pieces(trainer):  # 16-bit weights get their FP32 masters unrounded
            if placed.piece.master.dtype != placed.piece.parameter.dtype:
                importer.fill(shard for entry in placed.shards(placed.piece.master) for shard in shards_of(entry))
    else:
        _check_fit(source, trainer, architecture, ranks)
        with ranks.checked_together():
            notes += restore.restore(source, trainer, s)
    if s.flags.get("fp8_param_gather"):
        trainer.weights_from_masters()
    trainer.gather_weights()
    if source.keyword == "save" and (s.load or s.pretrained_checkpoint):
        notes.append(f"{s.load or s.pretrained_checkpoint} is not read, since `save` holds a checkpoint.")
    if source.saved and _took_yarn_for_rope(source.saved, s):
        notes.append(
            f"Warning: {source.folder} was trained with plain RoPE, because of use_rotary_position_embeddings, and "
            "this run has YaRN. To go on with that model, use position_embedding_type='rope' without YaRN's keywords."
        )
    if source.continued and (changes := compatibility.changes(source.continued, s)):
        notes.append(f"Changed since then: {', '.join(changes)}.")
    return notes


def _took_yarn_for_rope(saved: CheckpointMetadata, s: Settings) -> bool:
    asked = saved.keywords.get("position_embedding_type")
    return asked == s.position_embedding_type == "yarn" and saved.model.get("position_embedding_type") == "rope"


def doubts_about_the_model(source: CheckpointSource, trainer: Trainer, s: Settings, ranks: Ranks) -> list[str]:
    """A warning and no refusal, since a branch may mean to change the model. Every rank must call it."""
    evidence = Evidence.of(source.saved.model) if source.saved else None
    if not (evidence and source.saved) or changed_functions(source.saved.keywords, s):
        return []
    contradiction = probing.contradiction(evidence, trainer, s, ranks)
    if contradiction is None:
        return []
    return [
        f"Warning: This run's model is not the one that trained {source.folder}: {contradiction}. "
        "To go on with that one, give the model provider and the callbacks of that run."
    ]


def changed_functions(before: dict[str, Any], s: Settings) -> list[str]:
    """The keywords by which the same weights now give other losses."""
    return [
        name for name in differing(before, s.as_keywords()) if name not in ("vocab_size", "max_position_embeddings")
    ]


def take_over(save: Path | None, source: CheckpointSource | None, ranks: Ranks) -> tuple[Ledger, list[str]]:
    """Tidies what a kill or damage has left, now that the run is sure to start. Also returns warnings."""
    own = source if source and source.keyword == "save" else None
    ledger, warnings = Ledger(), []
    if ranks.is_first:
        for folder, damage in source.damaged.items() if source else ():
            fate = f"set aside as {folders.set_aside(folder).name}" if own else "passed over"
            warnings.append(f"{folder} is damaged: {damage}. It is {fate}.")
        if save:
            iteration = own.saved.iteration if own and own.saved else 0
            folders.clear_staging(save)
            if own:
                folders.point_trackers_at(save, iteration)
            ledger = Ledger.open(save, iteration)
            ledger.write(save)
    return ranks.from_rank(0, ledger), warnings
