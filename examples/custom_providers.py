"""A byte-level model with all three providers replaced. It needs no tokenizer and no prepared data.

    python examples/custom_providers.py
    torchrun --nproc_per_node 2 examples/custom_providers.py

Each provider also works alone, beside the other two built-in ones, and on any layout.
"""

import argparse
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from pretrain_engine import ModelType, PretrainEngine  # before Megatron, to keep its import quiet
from pretrain_engine.providers import get_batch

# isort: split
import torch
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.training import get_args
from megatron.training.arguments import core_transformer_config_from_args


class ByteWindows(torch.utils.data.Dataset[list[int]]):
    """An item is `seq_length + 1` token ids. The engine shuffles, batches and resumes."""

    def __init__(self, text: bytes, seq_length: int) -> None:
        self.text = text
        self.seq_length = seq_length

    def __len__(self) -> int:
        return (len(self.text) - 1) // self.seq_length

    def __getitem__(self, index: int) -> list[int]:
        start = index * self.seq_length
        return list(self.text[start : start + self.seq_length + 1])


def datasets_provider(train_val_test_num_samples: Sequence[int]) -> tuple[ByteWindows, ByteWindows, None]:
    text = Path(argparse.__file__).read_bytes()  # a long file that every Python has
    seq_length = get_args().seq_length
    held_out = len(text) // 20
    return ByteWindows(text[held_out:], seq_length), ByteWindows(text[:held_out], seq_length), None


def model_provider(
    pre_process: bool, post_process: bool, vp_stage: int | None = None, pg_collection: Any = None
) -> GPTModel:
    """Normalizes queries and keys, and rotates only half of each head."""
    args = get_args()
    config = core_transformer_config_from_args(args)
    config.qk_layernorm = True
    with_te = args.transformer_impl == "transformer_engine"
    return GPTModel(
        config,
        get_gpt_decoder_block_spec(config, use_transformer_engine=with_te, vp_stage=vp_stage),
        vocab_size=args.padded_vocab_size,
        max_sequence_length=args.max_position_embeddings,
        pre_process=pre_process,
        post_process=post_process,
        position_embedding_type="rope",
        rotary_percent=0.5,
        vp_stage=vp_stage,
        pg_collection=pg_collection,
    )


def forward_step(data_iterator: Iterator[Any], model: torch.nn.Module) -> tuple[Any, Callable[..., Any]]:
    """Leaves spaces out of the loss, and logs the loss in bits too."""
    batch = get_batch(data_iterator)
    mask = batch["loss_mask"] * (batch["labels"] != ord(" "))
    output = model(
        batch["tokens"],
        batch["position_ids"],
        batch["attention_mask"],
        labels=batch["labels"],
        loss_mask=mask,
    )

    def loss_func(losses: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, dict[str, Any]]:
        total = (losses * mask).sum()
        count = mask.sum()
        return total, count, {"bits_per_byte": (total.detach() * 1.442695, count)}

    return output, loss_func


if __name__ == "__main__":
    PretrainEngine(
        datasets_provider,
        model_provider,
        ModelType.encoder_or_decoder,
        forward_step,
        tokenizer_type="NullTokenizer",
        vocab_size=256,
        num_layers=2,
        hidden_size=128,
        ffn_hidden_size=384,
        num_attention_heads=4,
        num_query_groups=2,
        seq_length=128,
        max_position_embeddings=128,
        micro_batch_size=8,
        global_batch_size=16,
        train_iters=100,
        lr=3e-3,
        log_interval=10,
        save="runs/custom/checkpoints",
        tensorboard_dir="runs/custom/logs",
    ).run()
