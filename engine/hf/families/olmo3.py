"""OLMo 3: an OLMo 2 with a window in most layers, whose RoPE is never scaled."""

from pretrain_engine.hf.families import llama, olmo2, qwen2
from pretrain_engine.hf.family import Family
from pretrain_engine.hf.rope import local_and_global_rope

FAMILY = Family(
    "olmo3",
    "Olmo3ForCausalLM",
    (*olmo2.LINKS, local_and_global_rope(), qwen2.LAYER_TYPES),
    olmo2.TENSORS,
    llama.TRAINING,
)
