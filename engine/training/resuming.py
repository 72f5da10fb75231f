"""Starting from a checkpoint: a run that is already finished, loading, and taking over the save folder."""

from pathlib import Path
from typing import Any

from megatron.core.fp8_utils import is_float8tensor

from pretrain_engine.checkpoints import compatibility, folders, restore
from pretrain_engine.checkpoints.description import Description
from pretrain_engine.checkpoints.evidence import Evidence
from pretrain_engine.checkpoints.origin import Origin
from pretrain_engine.checkpoints.retention import Ledger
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
from pretrain_engine.training.heritage import Heritage, notes_on
from pretrain_engine.training.position import Result
from pretrain_engine.training.preflight import Cleared

_STARTS = {
    "save": "Resuming from {}.",
    "load": "Branching from {}.",
    "pretrained_checkpoint": "The first weights are those of {}.",
}


def result_if_finished(cleared: Cleared, ranks: Ranks) -> Result | None:
    origin, settings = cleared.origin, cleared.settings
    if not origin or not (saved := origin.continued) or saved.iteration < settings.train_iters:
        return None
    if ranks.is_first:
        for folder, damage in origin.damaged.items():
            print(f"Warning: {folder} is damaged: {damage}.")
        if not origin.damaged:  # a kill may have come between publishing and this
            folders.point_trackers_at(origin.folder.parent, saved.iteration)
        length = "num_rollout" if "rollouts" in saved.data else "train_iters"
        print(f"{origin.folder} already has {saved.iteration} steps. Raise {length} to go on.")
        if changes := compatibility.changes(saved, settings):
            print(f"Nothing was trained with {', '.join(changes)}. For a new run, change `save`.")
    ranks.barrier()
    return Result(saved.iteration, saved.loss, origin.folder)


def importer_of(heritage: Heritage, ranks: Ranks) -> Importer | None:
    """Downloads a published model's weights."""
    with ranks.checked_together():
        importer = Importer(heritage.published) if heritage.published else None
    return importer


def load_weights(
    origin: Origin, importer: Importer | None, chunks: Chunks, architecture: Architecture, ranks: Ranks
) -> list[str]:
    """Into a model without an optimizer. Returns what there is to say of it."""
    if importer:
        return _import(importer, chunks, ranks)
    _check_fit(origin, chunks, architecture, ranks)
    with ranks.checked_together():
        restore.restore_weights(origin.folder, chunks)
    return []


def _check_fit(origin: Origin, chunks: Chunks, architecture: Architecture, ranks: Ranks) -> None:
    with ranks.checked_together() as problems:
        problems += restore.mismatches(origin, chunks, architecture.tensor_keys, architecture.facts.get("vocab_size"))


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
    cleared: Cleared, importer: Importer | None, trainer: Trainer, architecture: Architecture, ranks: Ranks
) -> list[str]:
    """Loads the checkpoint that the run starts from, if it has one. Returns what the log should say of it."""
    if not (origin := cleared.origin):
        return []
    s, notes = cleared.settings, [_STARTS[origin.keyword].format(origin.name)]
    if importer:
        notes += [*notes_on(cleared.heritage, s), *_import(importer, trainer, ranks)]
        trainer.optimizer.reload_model_params()
        for placed in place_pieces(trainer):  # 16-bit weights get their FP32 masters unrounded
            if placed.piece.master.dtype != placed.piece.parameter.dtype:
                importer.fill(shard for entry in placed.shards(placed.piece.master) for shard in shards_of(entry))
    else:
        _check_fit(origin, trainer, architecture, ranks)
        with ranks.checked_together():
            notes += restore.restore(origin, trainer, s)
    if s.flags.get("fp8_param_gather"):
        trainer.weights_from_masters()
    trainer.gather_weights()
    if origin.keyword == "save" and (s.load or s.pretrained_checkpoint):
        notes.append(f"{s.load or s.pretrained_checkpoint} is not read, since `save` holds a checkpoint.")
    if origin.saved and _took_yarn_for_rope(origin.saved, s):
        notes.append(
            f"Warning: {origin.folder} was trained with plain RoPE, because of use_rotary_position_embeddings, and "
            "this run has YaRN. To go on with that model, use position_embedding_type='rope' without YaRN's keywords."
        )
    if origin.continued and (changes := compatibility.changes(origin.continued, s)):
        notes.append(f"Changed since then: {', '.join(changes)}.")
    return notes


def _took_yarn_for_rope(saved: Description, s: Settings) -> bool:
    asked = saved.keywords.get("position_embedding_type")
    return asked == s.position_embedding_type == "yarn" and saved.model.get("position_embedding_type") == "rope"


def doubts_about_the_model(origin: Origin, trainer: Trainer, s: Settings, ranks: Ranks) -> list[str]:
    """A warning and no refusal, since a branch may mean to change the model. Every rank must call it."""
    evidence = Evidence.of(origin.saved.model) if origin.saved else None
    if not (evidence and origin.saved) or changed_functions(origin.saved.keywords, s):
        return []
    contradiction = probing.contradiction(evidence, trainer, s, ranks)
    if contradiction is None:
        return []
    return [
        f"Warning: This run's model is not the one that trained {origin.folder}: {contradiction}. "
        "To go on with that one, give the model provider and the callbacks of that run."
    ]


def changed_functions(before: dict[str, Any], s: Settings) -> list[str]:
    """The keywords by which the same weights now give other losses."""
    return [
        name for name in differing(before, s.as_keywords()) if name not in ("vocab_size", "max_position_embeddings")
    ]


def take_over(save: Path | None, origin: Origin | None, ranks: Ranks) -> tuple[Ledger, list[str]]:
    """Tidies what a kill or damage has left, now that the run is sure to start. Also returns warnings."""
    own = origin if origin and origin.keyword == "save" else None
    ledger, warnings = Ledger(), []
    if ranks.is_first:
        for folder, damage in origin.damaged.items() if origin else ():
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
