"""`add_tokens` on a pretrained model: room for the new tokens, whose rows start at the mean of the old."""

from dataclasses import replace

import torch
import torch.distributed as dist
from megatron.core import parallel_state

from pretrain_engine.checkpoints.source import CheckpointSource
from pretrain_engine.config.keywords import Settings
from pretrain_engine.data.tokenizer import Tokenizer
from pretrain_engine.runtime.optimizer_parts import owned_pieces
from pretrain_engine.runtime.trainer import Trainer

_BY_TOKEN = ("embedding.word_embeddings.weight", "output_layer.weight")


def with_room_for_them(s: Settings, tokenizer: Tokenizer | None) -> Settings:
    """Many published models have spare rows already."""
    if not (s.add_tokens and tokenizer and "vocab_size" in s.inherited):
        return s
    return replace(s, flags=s.flags | {"vocab_size": max(s.flags["vocab_size"], tokenizer.identity["vocab_size"])})


def new_ids(source: CheckpointSource | None, tokenizer: Tokenizer | None) -> range:
    """Those that the weights of `pretrained_checkpoint` have never seen."""
    if not (source and source.keyword == "pretrained_checkpoint" and tokenizer and tokenizer.first_added):
        return range(0)
    known = source.saved.tokenizer["vocab_size"] if source.saved and source.saved.tokenizer else 0
    return range(max(known, tokenizer.first_added), tokenizer.identity["vocab_size"])


@torch.no_grad()
def start_at_the_mean(trainer: Trainer, new: range) -> None:
    """A new token then gets about the mean logit, and hardly changes what the model says. Every rank must call it."""
    group = parallel_state.get_tensor_model_parallel_group()
    pieces = list(owned_pieces(trainer.optimizer, trainer.models))
    for model in trainer.models:
        for weight in (each for name, each in model.named_parameters() if name.endswith(_BY_TOKEN)):
            first_id = group.rank() * len(weight)
            old_rows = min(max(new.start - first_id, 0), len(weight))
            mean = weight[:old_rows].sum(0, dtype=torch.float32) / new.start
            dist.all_reduce(mean, group=group)
            rows = range(old_rows, min(max(new.stop - first_id, 0), len(weight)))
            weight[rows.start : rows.stop] = mean.to(weight.dtype)
            width = weight.size(1)
            for piece in (each for each in pieces if each.parameter is weight):  # its FP32 master, or a span of that
                start = max(piece.span.start, rows.start * width)
                stop = max(start, min(piece.span.stop, rows.stop * width))
                places = torch.arange(start, stop, device=weight.device)
                piece.master.view(-1)[places - piece.span.start] = mean[places % width].to(piece.master.dtype)
