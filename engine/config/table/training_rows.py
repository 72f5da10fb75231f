"""The keywords that change the training of a given model."""

from pretrain_engine.config.table import conditions as c
from pretrain_engine.config.table.rows import Condition, Reach, nothing, training

_HAS_A_LOSS = Condition("a moe_router_load_balancing_type that is a loss", c.balancing_losses)
_POSITIONS = Condition(
    "RoPE or learned positions",
    lambda run: run.own_model or run.position_embedding_type not in ("alibi", "none"),
    {"position_embedding_type": "learned_absolute"},
)
_SCHEDULED = Condition(
    "a rate that decays",
    lambda run: run.lr_decay_style != "constant" or run.lr_warmup_fraction,
    varies=True,  # LLMBoost's and Megatron's scripts give the decay's length beside any style
)
_ONE_WEIGHT_DECAY = c.setting("weight_decay_incr_style", "constant")
_EXPERT_BIAS = c.setting("moe_router_enable_expert_bias", True, is_required=True, moe_router_score_function="sigmoid")
_NO_STEPS = {"train_iters": None}
_SCALING = (c.FP16, c.DYNAMIC_SCALE)
_OVERFLOWING = {"initial_loss_scale": 2.0**30}

ROWS = {
    "seq_length": training(8, 12),
    "global_batch_size": training(16),
    "step_batch_size_schedule": training("0:8 128:16", beside={"global_batch_size": None}),
    "train_iters": training(4),
    "train_tokens": training(500, beside=_NO_STEPS),
    "train_samples": training(32, beside=_NO_STEPS),
    "stages": training([{"iters": 2}, {"iters": 2, "seq_length": 8, "lr_decay_style": "linear"}], beside=_NO_STEPS),
    "iterations_to_skip": training([2]),
    "on_spike": training(),
    "seed": training(7),
    "init_method_std": training(0.05, when=c.NEW_WEIGHTS),
    "embedding_init_method_std": training(0.3, when=c.NEW_WEIGHTS),
    "projection_init_std": training(0.0, 0.08, when=c.NEW_WEIGHTS),
    "init_cutoff_factor": training(1.0, when=c.NEW_WEIGHTS),
    "perform_initialization": training(),
    "attention_dropout": training(0.1, follows_layout=True),
    "hidden_dropout": training(0.1, follows_layout=True),
    "max_z_loss_coeff": training(0.01),
    "z_loss_coeff": training(0.01),
    "reset_attention_mask": training(True),
    "reset_position_ids": training(True, when=_POSITIONS),
    "eod_mask_loss": training(True),
    # The optimizer
    "training_preset": training("fast"),
    "clip_grad": training(0, 0.1),
    "weight_decay": training(0, 1.0, when=_ONE_WEIGHT_DECAY),
    "weight_decay_incr_style": training("cosine", beside=c.CHANGING_DECAY.example),
    "start_weight_decay": training(0.5, when=c.CHANGING_DECAY),
    "end_weight_decay": training(2.0, when=c.CHANGING_DECAY),
    "apply_wd_to_qk_layernorm": training(True, when=(c.setting("qk_layernorm", True), c.WEIGHT_DECAY)),
    "rmsnorm_weight_decay_mult": training(2.0, when=(c.setting("normalization", "RMSNorm"), c.WEIGHT_DECAY)),
    # The learning rate
    "lr": training(2e-3),
    "min_lr": training(5e-4, when=c.DECAY),
    "lr_decay_style": training("linear", "constant", "inverse-square-root"),
    "lr_decay_iters": training(3, when=_SCHEDULED),
    "lr_warmup_iters": training(2),
    "lr_decay_samples": training(16, when=_SCHEDULED, beside={"lr_decay_iters": None}),
    "lr_warmup_samples": training(20),
    "lr_wsd_decay_samples": training(36, when=c.WSD, beside={"lr_wsd_decay_iters": None}),
    "lr_restart": training(when=Condition("load", lambda run: run.load)),
    "lr_warmup_fraction": training(0.4),
    "lr_warmup_init": training(5e-4, when=c.WARM_UP),
    "lr_wsd_decay_iters": training(3, when=c.WSD),
    "lr_wsd_decay_style": training("linear", "cosine", "minus_sqrt", when=c.WSD),
    "decoupled_lr": training(3e-3),
    "decoupled_min_lr": training(1e-3, when=(c.given("decoupled_lr", 3e-3), c.DECAY)),
    "override_opt_param_scheduler": nothing(True, instead="a resumed run always takes its schedule from the keywords"),
    # Experts
    "moe_router_load_balancing_type": training("aux_loss", "global_aux_loss", "none", when=c.EXPERTS),
    "moe_aux_loss_coeff": training(0.05, when=(c.EXPERTS, _HAS_A_LOSS)),
    "moe_z_loss_coeff": training(0.01, when=c.EXPERTS),
    "moe_router_bias_update_rate": training(0.05, when=(c.EXPERTS, _EXPERT_BIAS)),
    "moe_input_jitter_eps": training(0.1, when=c.EXPERTS, follows_layout=True),
    "moe_router_force_load_balancing": training(True, when=c.EXPERTS, follows_layout=True),
    "moe_expert_capacity_factor": training(0.6, when=c.EXPERTS, follows_layout=True),
    "moe_token_drop_policy": training("position", when=(c.EXPERTS, c.CAPACITY)),
    # Precision
    "bf16": training(True),
    "fp16": training(True),
    "fp32_residual_connection": training(True, when=c.SIXTEEN_BITS),
    "attention_softmax_in_fp32": nothing(True, instead="attention's softmax is always in FP32"),
    "loss_scale": training(2.0**30, when=c.FP16),
    "initial_loss_scale": training(2.0**30, when=_SCALING),
    "min_loss_scale": training(2.0**30, when=_SCALING, beside=_OVERFLOWING),
    "loss_scale_window": training(1, when=_SCALING),
    "hysteresis": training(1, when=_SCALING, beside=_OVERFLOWING),
    "te_fp8": training(True, follows_layout=True),
    "fp8": training("e4m3", when=c.FP8, reach=Reach.TE),
    "fp8_recipe": training("delayed", when=c.FP8, reach=Reach.TE),
    "fp8_margin": training(12, when=(c.FP8, c.DELAYED_SCALING), reach=Reach.TE),
    "fp8_amax_history_len": training(
        4, when=(c.FP8, c.DELAYED_SCALING, c.setting("fp8_amax_compute_algo", "max")), reach=Reach.TE
    ),
    "fp8_amax_compute_algo": training(
        "max", when=(c.FP8, c.DELAYED_SCALING, c.above_one("fp8_amax_history_len")), reach=Reach.TE
    ),
    "fp8_wgrad": training(when=(c.FP8, c.DELAYED_SCALING), reach=Reach.TE),
    "first_last_layers_bf16": training(True, when=c.FP8, reach=Reach.TE),
    "num_layers_at_start_in_bf16": training(2, when=(c.FP8, c.BF16_ENDS), reach=Reach.TE),
    "num_layers_at_end_in_bf16": training(2, when=(c.FP8, c.BF16_ENDS), reach=Reach.TE),
}
