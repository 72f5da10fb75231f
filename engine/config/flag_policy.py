"""Which of Megatron's further flags act in this engine. All others are refused by name.

Patterns match names in Megatron's args. A flag is listed only when something that the engine
calls reads it, so one that only Megatron's own loop carries out is never silently ignored.
"""

from enum import Enum
from fnmatch import fnmatchcase


class Reach(Enum):
    ALWAYS = "Passed to Megatron"
    TE = 'Passed with `transformer_impl="transformer_engine"`'
    OWN_MODEL = "Passed when you bring the model provider, which reads them"
    OWN_DATA = "Passed when you bring the dataset provider, which reads them"


PATTERNS = {
    Reach.ALWAYS: """
        kv_channels layernorm_epsilon layernorm_zero_centered_gamma add_qkv_bias qk_layernorm qk_l2_norm
        attention_output_gate fp32_residual_connection window_size window_attn_skip_freq
        rotary_percent rotary_interleaved rotary_seq_len_interpolation_factor use_rope_scaling
        rope_scaling_factor no_rope_freq use_rotary_position_embeddings yarn_* rotary_scaling_factor mscale*
        squared_relu quick_geglu glu_linear_offset activation_func_* embedding_init_method_std use_mup mup_*
        perform_initialization use_cpu_initialization deterministic_mode attention_softmax_in_fp32
        bias_gelu_fusion bias_swiglu_fusion bias_dropout_fusion no_persist_layer_norm
        clone_scatter_output_in_embedding recompute_* distribute_saved_activations spec

        expert_tensor_parallel_size moe_ffn_hidden_size moe_layer_freq moe_shared_expert_intermediate_size
        moe_shared_expert_gate moe_router_num_groups moe_router_group_topk moe_router_pre_softmax
        moe_router_topk_scaling_factor moe_router_score_function moe_router_dtype
        moe_router_enable_expert_bias moe_router_bias_update_rate moe_router_force_load_balancing
        moe_z_loss_coeff moe_input_jitter_eps moe_expert_capacity_factor moe_pad_expert_input_to_capacity
        moe_token_drop_policy moe_layer_recompute

        decoder_*_pipeline_num_layers account_for_*_in_pipeline_split pipeline_model_parallel_layout
        num_layers_per_virtual_pipeline_stage microbatch_group_size_per_vp_stage overlap_p2p_comm*
        pipeline_model_parallel_comm_backend use_tp_pp_dp_mapping nccl_communicator_config_path use_sharp
        sharp_enabled_group high_priority_stream_groups

        adam_* sgd_momentum apply_wd_to_qk_layernorm rmsnorm_weight_decay_mult decoupled_lr decoupled_min_lr
        lr_wsd_decay_style lr_wsd_decay_iters lr_warmup_fraction lr_warmup_init start_weight_decay
        end_weight_decay weight_decay_incr_style override_opt_param_scheduler loss_scale initial_loss_scale
        min_loss_scale loss_scale_window hysteresis grad_reduce_in_bf16 accumulate_allreduce_grads_in_fp32
        empty_unused_memory_level use_precision_aware_optimizer exp_avg_dtype exp_avg_sq_dtype

        manual_gc manual_gc_interval manual_gc_eval cuda_graph_impl cuda_graph_modules cuda_graph_warmup_steps
        overlap_param_gather_with_optimizer_step overlap_moe_expert_parallel_comm

        ddp_num_buckets ddp_bucket_size ddp_pad_buckets_for_high_nccl_busbw
        ddp_reduce_scatter_with_fp32_accumulation align_grad_reduce align_param_gather
        num_distributed_optimizer_instances

        vocab_size padded_vocab_size make_vocab_size_divisible_by vocab_file merge_file metadata_path
        special_tokens tiktoken_* tokenizer_sentencepiece_* tokenizer_hf_* trust_remote_code
        null_tokenizer_* chat_template create_attention_mask_in_dataloader pin_memory no_save_rng
    """,
    Reach.TE: """
        attention_backend flash_attention_version softmax_type attn_logit_softcapping
        apply_query_key_layer_scaling cp_comm_type hierarchical_context_parallel_sizes
        tp_comm_* fp8 fp8_recipe fp8_margin fp8_amax_* fp8_wgrad first_last_layers_bf16
        num_layers_at_*_in_bf16 te_rng_tracker use_te_activation_func fused_residual_rmsnorm
        moe_permute_fusion moe_router_fusion moe_shared_expert_overlap moe_router_padding_for_quantization
        moe_flex_dispatcher_* cpu_offloading_* multi_latent_attention q_lora_rank kv_lora_rank qk_head_dim
        qk_pos_emb_head_dim v_head_dim rope_type fp8_param_gather delay_wgrad_compute
    """,
    Reach.OWN_MODEL: """
        hybrid_layer_pattern is_hybrid_model mamba_state_dim mamba_head_dim mamba_num_* use_mamba_mem_eff_path
        experimental_attention_variant linear_attention_freq linear_conv_kernel_dim linear_*_head_dim
        linear_num_*_heads heterogeneous_layers_* encoder_num_layers decoder_num_layers bert_binary_head
        enable_experimental
    """,
    Reach.OWN_DATA: """
        mmap_bin_files num_dataset_builder_threads object_storage_cache_path
        mid_level_dataset_surplus allow_ambiguous_pad_tokens dataloader_fast_cache_load
        dataloader_defer_npy_index_mmap fim_* mask_prob short_seq_prob vocab_extra_ids
    """,
}

# Megatron's validation is not told of these. It would keep master weights in a form that only TE can read, and
# refuses the last with sharded checkpoints.
CARRIED_OUT_HERE = (
    "use_precision_aware_optimizer exp_avg_dtype exp_avg_sq_dtype overlap_param_gather_with_optimizer_step"
)

# What the engine does whatever it is told. Asking for exactly this is no mistake.
FIXED = {
    "calculate_per_token_loss": True,
    "ckpt_format": "torch_dist",
    "dist_ckpt_optim_fully_reshardable": True,
    "rerun_mode": "disabled",
    "enable_one_logger": False,
    "main_params_dtype": "fp32",
    "check_for_nan_in_loss_and_grad": False,  # Megatron's check ends the run, where the engine's skips the step
}
# Switches for what the engine's own loop always does. True is no mistake, and Megatron is not told.
IMPLIED = """
    check_for_nan_in_loss_and_grad exit_signal_handler* exit_on_missing_checkpoint use_pytorch_profiler
    distrib_optim_fully_reshardable_mem_efficient verify_integrity
"""

_ADVICE = {
    "train_data_path": "Use data_path.",
    "train_samples lr_*_samples": "Count in steps: train_iters, lr_decay_iters and lr_warmup_iters.",
    "cross_entropy_* fp16_lm_cross_entropy": "The engine always uses its own fused FP32 loss. Remove it.",
    "full_validation multiple_validation_sets validation_set_names": (
        "Use eval_iters=-1 for whole sets, and valid_data_path={name: prefix} for several."
    ),
    "ckpt_step": "Give `load` that step's iter_* folder.",
    "main_grads_dtype": "Use grad_reduce_in_bf16=True for gradients in BF16.",
    "enable_cuda_graph external_cuda_graph cuda_graph_scope*": "Use cuda_graph_impl and cuda_graph_modules.",
    "finetune": "Use pretrained_checkpoint in place of `load`.",
    "save_retain_interval": "Use keep_last or keep_best.",
    "exit_signal": "SIGTERM, SIGUSR1 and SIGINT always save and stop. Remove it.",
    "use_*_fsdp* *fsdp_*": "Data parallelism here is the distributed optimizer. Remove it.",
}


def matches(arg: str, patterns: str) -> bool:
    return any(fnmatchcase(arg, pattern) for pattern in patterns.split())


def reach_of(arg: str) -> Reach | None:
    return next((reach for reach, patterns in PATTERNS.items() if matches(arg, patterns)), None)


def refusal(name: str, arg: str) -> str:
    """Why the flag given as `name` is refused, and what to do."""
    if arg in FIXED:
        return f"{name} cannot be changed: the engine always runs with {arg}={FIXED[arg]!r}. Remove it."
    advice = next((text for patterns, text in _ADVICE.items() if matches(arg, patterns)), "Remove it.")
    return f"{name} is a Megatron flag that this engine does not carry out. {advice}"
