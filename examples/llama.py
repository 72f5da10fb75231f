"""A model of Llama 3 8B's shape on one node of 8 GPUs, in LLMBoost's calling style.

    torchrun --nproc_per_node 8 examples/llama.py

It trains on mock data until you give `data_path` in place of `mock_data`. The tokenizer is gated:
accept its terms on the Hugging Face hub and log in first.
"""

from pretrain_engine import ModelType, PretrainEngine
from pretrain_engine.providers import gpt_dataset_provider, gpt_forward_step, gpt_model_provider

if __name__ == "__main__":
    engine = PretrainEngine(
        gpt_dataset_provider,
        gpt_model_provider,
        ModelType.encoder_or_decoder,
        gpt_forward_step,
        num_layers=32,
        hidden_size=4096,
        ffn_hidden_size=14336,
        num_attention_heads=32,
        num_query_groups=8,
        seq_length=8192,
        max_position_embeddings=8192,
        rotary_base=500000,
        tp=8,
        pp=1,
        cp=1,
        sp=1,
        micro_batch_size=1,
        global_batch_size=128,
        train_iters=100,
        lr=3e-4,
        min_lr=3e-5,
        lr_warmup_iters=2,
        lr_decay_iters=100,
        bf16=True,
        te_fp8=0,
        tokenizer_model="meta-llama/Meta-Llama-3-8B",
        tensorboard_dir="logs/log_0.txt",  # a folder, whatever its name
        mock_data=True,
        save="runs/llama/checkpoints",
        args_defaults={"tokenizer_type": "GPT2BPETokenizer"},  # fills only what is unset, so it is not used
    )
    engine.run()
