"""The keywords that spread or speed up a run, and change its result by rounding at most."""

from pretrain_engine.config import value_types
from pretrain_engine.config.table import conditions as c
from pretrain_engine.config.table.rows import Condition, Reach, layout, nothing, speed

_MANUAL_GC = c.setting("manual_gc", True, is_required=True)
_EP_OVERLAP = c.setting("overlap_moe_expert_parallel_comm", True, is_required=True, num_experts=4, ep=2, bf16=True)
_ONE_INSTANCE = Condition(
    "num_distributed_optimizer_instances=1", lambda run: run.num_distributed_optimizer_instances == 1
)
_WIDER_ROUTER = Condition(
    "a model in 16 bits, where it is 'fp32'",
    lambda run: run.moe_router_dtype == "fp64" or c.SIXTEEN_BITS.holds(run),
    varies=True,
)
_DISPATCHED = Condition(  # one rank's grouped experts sort their tokens themselves
    "experts on several ranks, moe_grouped_gemm=False or Transformer Engine",
    lambda run: (
        run.ep * (run.expert_tensor_parallel_size or run.tp) > 1
        or run.moe_grouped_gemm is False
        or c.MEGATRONS_LAYERS.holds(run)
    ),
    {"ep": 2},
    varies=True,
)
_BUCKETS = (c.REPLICAS, c.OVERLAPPED_REDUCE)
_USER_BUFFERS = (c.TP, c.SP, c.TP_OVERLAP)

ROWS = {
    "tp": layout(2, 4),
    "pp": layout(2),
    "cp": layout(2, 4),
    "ep": layout(2, 4, when=c.EXPERTS),
    "sp": layout(False, when=c.TP),
    "expert_tensor_parallel_size": layout(1, when=c.EXPERTS, beside={"tp": 2}),
    "virtual_pipeline_model_parallel_size": layout(2, when=c.PP, beside={"num_layers": 4}),
    "num_layers_per_virtual_pipeline_stage": layout(1, when=c.PP, beside={"num_layers": 4}),
    "decoder_first_pipeline_num_layers": layout(1, when=c.PP, beside={"num_layers": 4}),
    "decoder_last_pipeline_num_layers": layout(1, when=c.PP, beside={"num_layers": 4}),
    "account_for_embedding_in_pipeline_split": layout(True, when=c.PP, beside={"num_layers": 3}),
    "account_for_loss_in_pipeline_split": layout(True, when=c.PP, beside={"num_layers": 3}),
    "pipeline_model_parallel_layout": layout("Et|tttL", when=c.PP, beside={"num_layers": 4}),
    "microbatch_group_size_per_vp_stage": layout(4, when=c.INTERLEAVED, beside={"global_batch_size": 16}),
    "use_tp_pp_dp_mapping": layout(True, when=(c.PP, c.REPLICAS), beside={"processes": 4}),
    "hierarchical_context_parallel_sizes": layout(when=(c.CP, c.given("cp_comm_type", "a2a+p2p")), reach=Reach.TE),
    "num_distributed_optimizer_instances": layout(2, when=(c.REPLICAS, c.SHARDED_OPTIMIZER), beside={"processes": 4}),
    "micro_batch_size": speed(1, 4),
    "make_vocab_size_divisible_by": speed(1, 24, when=c.setting("padded_vocab_size", None), range=value_types.Count),
    "padded_vocab_size": speed(384),
    # Exchanges
    "use_distributed_optimizer": speed(False, when=c.REPLICAS),
    "overlap_grad_reduce": speed(False, when=c.REPLICAS),
    "overlap_param_gather": speed(False, when=c.REPLICAS),
    "overlap_param_gather_with_optimizer_step": layout(True, when=(c.REPLICAS, c.INTERLEAVED), beside={"processes": 4}),
    "align_grad_reduce": speed(
        False, when=(*_BUCKETS, c.PP, _ONE_INSTANCE), beside={**c.INTERLEAVED.example, "processes": 4}
    ),
    "align_param_gather": speed(False, when=(*_BUCKETS, c.INTERLEAVED), beside={"processes": 4}),
    "ddp_bucket_size": speed(2000, when=_BUCKETS),
    "ddp_num_buckets": speed(3, when=_BUCKETS),
    "ddp_pad_buckets_for_high_nccl_busbw": speed(True, when=(c.REPLICAS, c.SHARDED_OPTIMIZER)),
    "ddp_reduce_scatter_with_fp32_accumulation": speed(True, when=(c.REPLICAS, c.SHARDED_OPTIMIZER)),
    "grad_reduce_in_bf16": speed(True, when=c.varying(c.setting("bf16", True, None))),
    "accumulate_allreduce_grads_in_fp32": speed(True, when=c.varying(c.setting("fp16", True))),
    "overlap_p2p_comm": layout(False, when=c.INTERLEAVED, beside={"pp": 4, "num_layers": 8}),
    "overlap_p2p_comm_warmup_flush": layout(True, when=c.INTERLEAVED),
    "clone_scatter_output_in_embedding": speed(
        False, when=(c.TP, c.SP), beside={"position_embedding_type": "learned_absolute"}
    ),
    "overlap_moe_expert_parallel_comm": layout(True, when=(c.EXPERTS, c.EP, c.SIXTEEN_BITS)),
    "delay_wgrad_compute": layout(True, when=_EP_OVERLAP, reach=Reach.TE),
    "moe_token_dispatcher_type": speed("allgather", when=(c.EXPERTS, _DISPATCHED)),
    "moe_flex_dispatcher_backend": speed(when=(c.EXPERTS, c.FLEX), reach=Reach.TE),
    "moe_flex_dispatcher_num_sms": speed(when=(c.EXPERTS, c.FLEX), reach=Reach.TE),
    "moe_shared_expert_overlap": speed(True, when=(c.EXPERTS, c.SHARED_EXPERT), reach=Reach.TE),
    "cp_comm_type": layout("all_gather", "a2a", when=(c.CP, c.SIXTEEN_BITS), reach=Reach.TE),
    "tp_comm_overlap": layout(when=(c.TP, c.SP), reach=Reach.TE),
    "tp_comm_overlap_ag": layout(when=_USER_BUFFERS, reach=Reach.TE),
    "tp_comm_overlap_rs": layout(when=_USER_BUFFERS, reach=Reach.TE),
    "tp_comm_overlap_rs_dgrad": layout(when=_USER_BUFFERS, reach=Reach.TE),
    "tp_comm_overlap_cfg": layout(when=_USER_BUFFERS, reach=Reach.TE),
    "tp_comm_bulk_dgrad": layout(when=_USER_BUFFERS, reach=Reach.TE),
    "tp_comm_bulk_wgrad": layout(when=_USER_BUFFERS, reach=Reach.TE),
    "tp_comm_bootstrap_backend": layout(when=_USER_BUFFERS, reach=Reach.TE),
    "tp_comm_split_ag": nothing(False, instead="it is for a Transformer Engine before 1.5"),
    "tp_comm_split_rs": nothing(False, instead="it is for a Transformer Engine before 1.5"),
    "distributed_backend": speed(),
    "pipeline_model_parallel_comm_backend": layout(when=(c.PP, c.NCCL)),
    "nccl_communicator_config_path": speed(when=c.NCCL),
    "high_priority_stream_groups": speed(when=c.NCCL),
    "use_sharp": layout(when=(c.NCCL, c.REPLICAS)),
    "sharp_enabled_group": layout(when=c.setting("use_sharp", True)),
    "no_async_tensor_model_parallel_allreduce": nothing(False, instead="Megatron always overlaps that all-reduce"),
    "use_contiguous_parameters_in_local_ddp": nothing(
        True, instead="Megatron always keeps gradients in contiguous buffers"
    ),
    # Memory
    "recompute_granularity": speed("full", "selective"),
    "recompute_activations": speed(True),
    "recompute_method": speed("block", when=c.FULL_RECOMPUTATION),
    "recompute_num_layers": speed(2, when=c.FULL_RECOMPUTATION),
    "recompute_modules": speed(["mlp"], ["core_attn", "layernorm"], when=c.SELECTIVE_RECOMPUTATION),
    "moe_layer_recompute": speed(True, when=c.EXPERTS),
    "distribute_saved_activations": layout(True, when=c.TP, beside={"recompute_granularity": "full", "sp": False}),
    "fp8_param_gather": speed(True, when=c.FP8, reach=Reach.TE),
    "cpu_offloading_num_layers": speed(reach=Reach.TE),
    "cpu_offloading_retain_pinned_cpu_buffers": speed(when=c.given("cpu_offloading_num_layers", 1), reach=Reach.TE),
    "empty_unused_memory_level": speed(when=c.GPU),
    "use_cpu_initialization": speed(when=c.GPU),
    "manual_gc": speed(True),
    "manual_gc_interval": speed(1, when=_MANUAL_GC),
    "manual_gc_eval": speed(False, when=_MANUAL_GC),
    # Kernels
    "transformer_impl": speed("transformer_engine"),
    "use_flash_attn": speed(False),
    "attention_backend": speed("flash", when=c.SIXTEEN_BITS, reach=Reach.TE),
    "flash_attention_version": speed(2, when=c.SIXTEEN_BITS, reach=Reach.TE),
    "apply_query_key_layer_scaling": speed(reach=Reach.TE),
    "disable_te_fused_rope": speed(True, when=(c.TE, c.ROPE)),
    "use_te_activation_func": speed(reach=Reach.TE),
    "fused_residual_rmsnorm": speed(when=c.setting("normalization", "RMSNorm"), reach=Reach.TE),
    "te_rng_tracker": speed(reach=Reach.TE),
    "moe_grouped_gemm": speed(False, when=c.EXPERTS),
    "moe_router_dtype": speed("fp64", when=(c.EXPERTS, _WIDER_ROUTER)),
    "moe_pad_expert_input_to_capacity": speed(True, when=(c.EXPERTS, c.CAPACITY)),
    "moe_permute_fusion": speed(False, when=c.EXPERTS, reach=Reach.TE),
    "moe_router_fusion": speed(False, when=c.EXPERTS, reach=Reach.TE),
    "moe_router_padding_for_quantization": speed(when=(c.EXPERTS, c.FP8), reach=Reach.TE),
    "compile_kernels": speed(),
    "skip_unavailable": speed(),
    "gemm_tuning": speed(when=c.LOCAL),
    "bias_dropout_fusion": speed(when=(c.GPU, c.MEGATRONS_LAYERS)),
    "bias_swiglu_fusion": speed(when=(c.GPU, c.MEGATRONS_LAYERS, c.setting("swiglu", True))),
    "bias_gelu_fusion": speed(when=(c.GPU, c.MEGATRONS_LAYERS, c.setting("swiglu", False))),
    "no_gradient_accumulation_fusion": speed(),
    "deterministic_mode": speed(True),
    "cuda_graph_impl": speed(),
    "cuda_graph_modules": speed(when=c.GRAPHS),
    "cuda_graph_warmup_steps": speed(when=c.GRAPHS),
    "no_masked_softmax_fusion": nothing(False, instead="attention is one fused kernel, softmax included"),
    "no_persist_layer_norm": nothing(True, instead="neither kernel set has Apex's norm"),
    "use_mcore_models": nothing(False, instead="the model is always a Megatron Core one"),
    # Loading data
    "num_workers": speed(),
    "pin_memory": speed(when=c.GPU),
    "create_attention_mask_in_dataloader": speed(),
}
