"""A tiny model on the tokenizer and data that `pretrain-engine demo` leaves in runs/demo.

    python examples/laptop.py
    torchrun --nproc_per_node 2 examples/laptop.py

Both give the same losses. Stop it at any time and start it again, either way: it goes on from its
last checkpoint.
"""

from pretrain_engine import PretrainEngine

if __name__ == "__main__":
    PretrainEngine(
        num_layers=2,
        hidden_size=128,
        ffn_hidden_size=384,
        num_attention_heads=4,
        num_query_groups=2,
        seq_length=128,
        max_position_embeddings=128,
        micro_batch_size=8,
        global_batch_size=16,
        train_iters=200,
        lr=3e-3,
        lr_warmup_iters=2,
        tokenizer_model="runs/demo/tokenizer",
        data_path="runs/demo/data/train",
        valid_data_path="runs/demo/data/valid",
        log_interval=10,
        save="runs/laptop/checkpoints",
        save_interval=50,
        tensorboard_dir="runs/laptop/logs",
    ).run()
