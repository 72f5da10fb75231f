"""Named ways to train, for any model's size. A released one never changes."""

import math
from collections.abc import Mapping
from typing import Any

FAST_GROUPS = {"*word_embeddings*": {"lr_mult": 5, "weight_decay": 0}}

# With any of these, a model with QK norm might fit no family that exports.
_OF_ANOTHER_FAMILY = """
    normalization norm_placement position_embedding_type swiglu openai_gelu geglu squared_relu quick_geglu activation
    disable_bias_linear add_qkv_bias multi_latent_attention qk_l2_norm qk_clip no_rope_freq
""".split()


def fast_architecture(given: Mapping[str, Any]) -> dict[str, Any]:
    """For a model that no preset or checkpoint gives. With QK norm, the default one is a Qwen3."""
    return {} if given.keys() & _OF_ANOTHER_FAMILY else {"qk_layernorm": True}


def fast_defaults(given: Mapping[str, Any], hidden_size: int) -> dict[str, Any]:
    """What modded-nanogpt and nanochat have shown to help. `benchmarks/time_to_loss.py` measures it as a whole."""
    steps = given.get("lr_decay_iters") or given.get("train_iters", 0)
    defaults: dict[str, Any] = {
        "optimizer": "muon",
        "muon_momentum": 0.85,
        "adam_beta1": 0.8,
        "adam_beta2": 0.95,
        "param_groups": FAST_GROUPS,
        "projection_init_std": 0.0,
        # Muon's updates are scaled by the root of the width, so this keeps their spectral norm.
        "lr": max(round(0.012 * math.sqrt(128 / hidden_size), 5), given.get("min_lr", 0)),
        "min_lr": 0.0,
        "lr_decay_style": "WSD",
        "lr_decay_iters": None,
    }
    if "lr_warmup_fraction" not in given:
        defaults["lr_warmup_iters"] = steps // 100
    if given.get("lr_decay_style", "WSD") == "WSD":
        defaults |= {"lr_wsd_decay_style": "linear", "lr_wsd_decay_iters": max(1, steps // 2)}
    return defaults
