"""The keywords that say which function a model computes."""

from pretrain_engine.config import value_types
from pretrain_engine.config.table import conditions as c
from pretrain_engine.config.table.rows import Condition, Reach, model, nothing, training

_STRETCHES = Condition(
    "a rotary_scaling_factor above 1, where it is 'yarn'",
    lambda run: run.position_embedding_type != "yarn" or run.rotary_scaling_factor != 1,
)
_YARN = (c.YARN, c.YARN_FACTOR)
_ROUTING = (c.EXPERTS, c.TOP_K)
_GROUPS_OF_A_PRESET = {"preset": "llama3-8b", "num_query_groups": None, "num_attention_heads": 16, "kv_channels": 4}
_SIGMOID = {"moe_router_score_function": "sigmoid"}

ROWS = {
    "preset": training("gpt2"),
    "num_layers": model(1, 3, 4),
    "hidden_size": model(48, 64),
    "ffn_hidden_size": model(48, 96),  # required, also where every layer has experts of another width
    "num_attention_heads": model(2, 8),
    "num_query_groups": model(1, 4),
    "group_query_attention": training(False, beside=_GROUPS_OF_A_PRESET),
    "kv_channels": model(4, 16, range=value_types.Count),
    "vocab_size": model(64, 300, range=value_types.Count),
    "max_position_embeddings": model(32, beside={"position_embedding_type": "learned_absolute"}),
    "untie_embeddings_and_output_weights": model(False),
    "normalize_output_layer": model(True),
    "disable_bias_linear": model(False),
    "add_qkv_bias": model(True, when=c.setting("disable_bias_linear", True)),
    "spec": training(),
    # Norms
    "normalization": model("LayerNorm"),
    "layernorm_epsilon": model(1e-3, range=value_types.Positive),
    "layernorm_zero_centered_gamma": model(True, beside={"rmsnorm_weight_decay_mult": 1.0}),
    "qk_layernorm": model(True, when=c.setting("qk_l2_norm", False)),
    "qk_l2_norm": model(True),
    # Positions
    "position_embedding_type": model("learned_absolute", "alibi", "none", when=_STRETCHES),
    "no_position_embedding": nothing(
        False, when=c.setting("position_embedding_type", "learned_absolute"), instead="position_embedding_type decides"
    ),
    "use_rotary_position_embeddings": nothing(True, when=c.ROPE, instead="position_embedding_type decides"),
    "rotary_base": model(100, when=c.ROPE),
    "rotary_percent": model(0.5, when=c.PLAIN_ROPE, range=value_types.Share),
    "rotary_interleaved": model(True, when=c.PLAIN_ROPE),
    "rotary_seq_len_interpolation_factor": model(2, when=c.PLAIN_ROPE),
    "no_rope_freq": model(2, when=c.ROPE),
    "use_rope_scaling": model(True, when=c.PLAIN_ROPE),
    "rope_scaling_factor": model(2.0, when=c.LLAMA_3_SCALING, range=value_types.Positive),
    "rope_low_freq_factor": model(2.0, when=c.LLAMA_3_SCALING),
    "rope_high_freq_factor": model(32.0, when=c.LLAMA_3_SCALING),
    "rope_original_max_position_embeddings": model(16, when=c.LLAMA_3_SCALING),
    "rotary_scaling_factor": model(2.0, when=c.YARN),
    "yarn_original_max_position_embeddings": model(4096, when=_YARN),
    "yarn_beta_fast": model(0.9, when=_YARN),
    "yarn_beta_slow": model(0.01, when=_YARN),
    "yarn_correction_range_round_to_int": model(False, when=_YARN),
    "mscale": model(2.0, when=_YARN),
    "mscale_all_dim": model(0.5, when=_YARN),
    # Attention
    "attention_output_gate": model(True),
    "window_size": model([3, 0], [9, 0]),
    "window_attn_skip_freq": model(2, when=c.given("window_size", [3, 0])),
    "softmax_type": model("off-by-one", "learnable", reach=Reach.TE),
    "attn_logit_softcapping": model(reach=Reach.TE),
    "multi_latent_attention": model(reach=Reach.TE),
    "q_lora_rank": model(when=c.LATENT, reach=Reach.TE),
    "kv_lora_rank": model(when=c.LATENT, reach=Reach.TE),
    "qk_head_dim": model(when=c.LATENT, reach=Reach.TE),
    "qk_pos_emb_head_dim": model(when=c.LATENT, reach=Reach.TE),
    "v_head_dim": model(when=c.LATENT, reach=Reach.TE),
    "rope_type": model(when=c.LATENT, reach=Reach.TE),
    # Activations
    "swiglu": model(False),
    "openai_gelu": model(True),
    "squared_relu": model(True),
    "quick_geglu": model(True),
    "glu_linear_offset": model(1.0, when=c.GATED),
    "activation_func_clamp_value": model(0.3, when=c.GATED, beside={"num_experts": 4}),
    "activation_func_tanh_clamp_scale": model(0.5),
    "activation_func_tanh_clamp_scale_linear": model(
        0.5, when=(c.GATED, c.given("activation_func_tanh_clamp_scale", 1.0))
    ),
    # muP
    "use_mup": model(True),
    "mup_base_hidden_size": model(8, when=c.MUP),
    "mup_base_head_dim": model(4.0, when=c.MUP),
    "mup_embedding_mult": model(2.0, when=c.MUP),
    "mup_output_mult": model(0.25, when=c.MUP),
    "mup_attn_scale_power": model(0.75, when=c.MUP),
    "mup_width_mult": model(when=c.MUP, instead="Megatron computes it from mup_base_hidden_size"),
    # Experts
    "num_experts": model(2, 4),
    "moe_ffn_hidden_size": model(24, 32, when=c.EXPERTS, range=value_types.Count),
    "moe_layer_freq": model(2, when=c.EXPERTS),
    "moe_shared_expert_intermediate_size": model(16, when=c.EXPERTS),
    "moe_shared_expert_gate": model(True, when=(c.EXPERTS, c.SHARED_EXPERT)),
    "moe_router_topk": model(1, 3, when=c.EXPERTS),
    "moe_router_score_function": model("sigmoid", "sqrtsoftplus", when=_ROUTING),
    "moe_router_pre_softmax": model(True, when=(*_ROUTING, c.setting("moe_router_score_function", "softmax"))),
    "moe_router_topk_scaling_factor": model(2.5, when=_ROUTING),
    "moe_router_num_groups": model(2, when=(*_ROUTING, c.GROUPED_ROUTING), beside={"moe_router_group_topk": 1}),
    "moe_router_group_topk": model(1, when=_ROUTING, beside={"moe_router_num_groups": 2}),
    "moe_router_enable_expert_bias": model(True, when=_ROUTING, beside=_SIGMOID),
}
