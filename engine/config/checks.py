"""Checks across keywords. Each yields its problems, so that all are reported together."""

from collections.abc import Callable, Iterator
from math import gcd, isqrt

from pretrain_engine.config import data_paths
from pretrain_engine.config.errors import one_of
from pretrain_engine.config.flag_checks import flags_are_in_range, flags_have_their_switch
from pretrain_engine.config.flag_policy import reach_of
from pretrain_engine.config.flags import megatron_flags
from pretrain_engine.config.keywords import KEYWORDS, Settings
from pretrain_engine.config.table.rows import Reach

type Check = Callable[[Settings], Iterator[str]]

CHECKS: list[Check] = [flags_are_in_range, flags_have_their_switch]

UNEVEN_ENDS = ("decoder_first_pipeline_num_layers", "decoder_last_pipeline_num_layers")
NO_FIRST_WEIGHTS = (
    "perform_initialization=False leaves the weights unset, and no checkpoint gives any. "
    "Remove it, or add pretrained_checkpoint."
)
_OWN_STAGES = ("pipeline_model_parallel_layout", "hybrid_layer_pattern")


def check(function: Check) -> Check:
    CHECKS.append(function)
    return function


def divisors(number: int) -> list[int]:
    low = [n for n in range(1, isqrt(number) + 1) if number % n == 0]
    return sorted({*low, *(number // n for n in low)})


@check
def heads_divide_hidden_size(s: Settings) -> Iterator[str]:
    if "kv_channels" not in s.flags and s.hidden_size % s.num_attention_heads:
        yield (
            f"hidden_size={s.hidden_size} cannot be split into num_attention_heads={s.num_attention_heads}. "
            "Use a multiple, or give the size of a head as kv_channels."
        )


@check
def rope_has_pairs(s: Settings) -> Iterator[str]:
    head = s.flags.get("kv_channels", s.hidden_size / s.num_attention_heads)
    if s.position_embedding_type in ("rope", "yarn") and head % 2 == 1:
        yield f"RoPE needs an even head size, and this one is {int(head)}. Change hidden_size or kv_channels."


@check
def groups_divide_heads(s: Settings) -> Iterator[str]:
    heads, groups = s.num_attention_heads, s.num_query_groups
    if heads % groups:
        yield (
            f"num_attention_heads={heads} cannot be shared among num_query_groups={groups}. "
            f"Use num_query_groups={one_of(divisors(heads))}."
        )
    elif not s.group_query_attention and groups != heads:
        yield f"group_query_attention=False contradicts num_query_groups={groups}. Remove one of them."


@check
def tp_divides_heads(s: Settings) -> Iterator[str]:
    if s.num_attention_heads % s.tp:
        yield (
            f"num_attention_heads={s.num_attention_heads} cannot be split over tp={s.tp}. "
            f"Use tp={one_of(divisors(s.num_attention_heads))}."
        )
    elif s.num_query_groups % s.tp and s.tp % s.num_query_groups:
        usable = divisors(gcd(s.num_attention_heads, s.num_query_groups))
        yield f"num_query_groups={s.num_query_groups} cannot be split over tp={s.tp}. Use tp={one_of(usable)}."


@check
def tp_divides_ffn(s: Settings) -> Iterator[str]:
    if s.ffn_hidden_size % s.tp:
        yield f"ffn_hidden_size={s.ffn_hidden_size} cannot be split over tp={s.tp}. Use a multiple of {s.tp}."


@check
def sequence_can_be_split(s: Settings) -> Iterator[str]:
    if s.cp > 1 and s.seq_length % (2 * s.cp):
        yield (
            f"seq_length={s.seq_length} cannot be split over cp={s.cp}, where each rank takes two equal "
            f"pieces. Use a multiple of {2 * s.cp}."
        )
    elif s.sp and s.seq_length % (s.tp * s.cp):
        yield (
            f"seq_length={s.seq_length} cannot be split over tp={s.tp} for sequence parallelism. "
            f"Use a multiple of {s.tp * s.cp}, or sp=False."
        )


@check
def stages_divide_layers(s: Settings) -> Iterator[str]:
    if s.chunks > 1 and s.pp == 1:
        yield f"virtual_pipeline_model_parallel_size={s.chunks} needs a pipeline. Use pp=2 or more."
    if s.chunks > 1 and s.pp == 2 and not s.flags.get("overlap_p2p_comm", True):
        yield "With overlap_p2p_comm=False, an interleaved pipeline needs more than pp=2. Remove one of them."
    if any(name in s.flags for name in _OWN_STAGES):
        return
    if uneven := {name: s.flags[name] for name in UNEVEN_ENDS if name in s.flags}:
        yield from _uneven_stages_fit(s, uneven)
        return
    ends = sum(bool(s.flags.get(f"account_for_{end}_in_pipeline_split")) for end in ("embedding", "loss"))
    if (s.num_layers + ends) % s.pp:
        yield (
            f"num_layers={s.num_layers} cannot be split over pp={s.pp}. Use pp="
            f"{one_of(divisors(s.num_layers + ends))}, or uneven stages with decoder_first_pipeline_num_layers."
        )
    elif (per_stage := (s.num_layers + ends) // s.pp) % s.chunks:
        yield (
            f"A stage's {per_stage} layers cannot be split into virtual_pipeline_model_parallel_size="
            f"{s.chunks} chunks. Use {one_of(divisors(per_stage))}."
        )
    elif per_stage % (size := s.flags.get("num_layers_per_virtual_pipeline_stage") or 1):
        yield (
            f"A stage's {per_stage} layers cannot be split into num_layers_per_virtual_pipeline_stage={size}. "
            f"Use {one_of(divisors(per_stage))}."
        )


def _uneven_stages_fit(s: Settings, ends: dict[str, int]) -> Iterator[str]:
    spelt = " and ".join(f"{name}={layers}" for name, layers in ends.items())
    stages, left = s.pp - len(ends), s.num_layers - sum(ends.values())
    if min(ends.values()) < 1 or stages < 0 or left < stages or (left % stages if stages else left):
        yield (
            f"With {spelt}, {left} of num_layers={s.num_layers} are left for {max(stages, 0)} other stages of "
            f"pp={s.pp}. Give every stage a layer, and those others the same number."
        )
    elif any(layers % s.chunks for layers in (*ends.values(), left // max(stages, 1))):
        yield f"With {spelt}, not every stage can be split into {s.chunks} chunks. Use multiples of {s.chunks}."


@check
def micro_batches_fill_the_batch(s: Settings) -> Iterator[str]:
    if s.global_batch_size % s.micro_batch_size:
        yield (
            f"global_batch_size={s.global_batch_size} is not a multiple of micro_batch_size="
            f"{s.micro_batch_size}. Use micro_batch_size={one_of(divisors(s.global_batch_size)[:12])}."
        )


@check
def positions_cover_the_sequence(s: Settings) -> Iterator[str]:
    if s.seq_length > s.max_position_embeddings:
        yield (
            f"seq_length={s.seq_length} is beyond max_position_embeddings={s.max_position_embeddings}. "
            + (
                "The checkpoint has learned no later position, so lower seq_length."
                if "max_position_embeddings" in s.inherited
                else f"Raise max_position_embeddings to {s.seq_length}."
            )
        )


@check
def position_keywords_agree(s: Settings) -> Iterator[str]:
    kind = s.position_embedding_type
    if kind == "learned_absolute" and s.no_position_embedding:
        yield f"no_position_embedding=True contradicts position_embedding_type={kind!r}. Remove one of them."
    if kind not in ("rope", "yarn"):
        for name in sorted(s.explicit):
            if name.startswith(("rotary_", "use_rotary_", "use_rope_")):
                yield f"{name} is for RoPE, but position_embedding_type={kind!r}. Remove one of them."
    elif s.reset_position_ids and not s.reset_attention_mask:
        yield (
            "reset_position_ids=True alone changes nothing under RoPE, which sees only distances. "
            "Add reset_attention_mask=True, or remove it."
        )


@check
def yarn_stands_alone(s: Settings) -> Iterator[str]:
    if s.position_embedding_type != "yarn":
        return
    if s.flags.get("rotary_interleaved"):
        yield "Megatron's YaRN cannot carry out rotary_interleaved=True. Remove it, or use plain RoPE."
    for name in ("rotary_percent", "use_rope_scaling", "rotary_seq_len_interpolation_factor"):
        if (value := s.flags.get(name)) and value != megatron_flags()[name].default:
            yield (
                f"Megatron's YaRN would ignore {name}={value}. For a longer context, "
                "use position_embedding_type='rope' with a larger rotary_base or with use_rope_scaling=True."
            )


@check
def rope_scaling_has_a_range(s: Settings) -> Iterator[str]:
    if (low := s.rope_low_freq_factor or 1) >= (high := s.rope_high_freq_factor or 4):
        yield f"rope_low_freq_factor={low} must be below rope_high_freq_factor={high}. Change one of them."


@check
def warm_up_ends_before_the_decay(s: Settings) -> Iterator[str]:
    if (s.lr_warmup_iters or 0) >= s.lr_decay_iters:
        yield (
            f"lr_warmup_iters={s.lr_warmup_iters} does not end before the decay does, at lr_decay_iters="
            f"{s.lr_decay_iters}. Shorten the warm-up, or raise lr_decay_iters."
        )
    if s.lr_warmup_iters and "lr_warmup_fraction" in s.flags:
        yield "lr_warmup_iters and lr_warmup_fraction both set the warm-up. Keep one of them."


@check
def rates_are_ordered(s: Settings) -> Iterator[str]:
    if s.min_lr > s.lr:
        yield f"min_lr={s.min_lr} is above lr={s.lr}. Lower min_lr, or raise lr."


@check
def optimizer_keywords_agree(s: Settings) -> Iterator[str]:
    for needed in ("use_distributed_optimizer", "overlap_grad_reduce"):
        if s.overlap_param_gather and not getattr(s, needed):
            yield f"overlap_param_gather=True needs {needed}=True. Change one of them."
    if s.optimizer != "adam" and s.use_distributed_optimizer:
        yield "use_distributed_optimizer=True needs optimizer='adam'. Change one of them."
    if s.optimizer != "adam" and s.optimizer_cpu_offload:
        yield f"optimizer_cpu_offload=True is for AdamW's moments, and optimizer={s.optimizer!r}. Change one of them."


@check
def muon_has_whole_matrices(s: Settings) -> Iterator[str]:
    if s.optimizer == "muon" and max(s.tp, s.flags.get("expert_tensor_parallel_size", 1)) > 1:
        yield (
            "optimizer='muon' needs whole matrices, and tensor parallelism splits them. "
            "Use tp=1 with pp, cp or ep, or optimizer='adam'."
        )


@check
def one_precision_and_activation(s: Settings) -> Iterator[str]:
    if s.bf16 and s.fp16:
        yield "bf16=True and fp16=True exclude each other. Keep one of them."
    chosen = [name for name in ("swiglu", "openai_gelu") if getattr(s, name)]
    if len(chosen := chosen + [name for name in ("squared_relu", "quick_geglu") if s.flags.get(name)]) > 1:
        yield f"{chosen[0]}=True and {chosen[1]}=True exclude each other. Keep one of them."
    for name in s.flags:
        if name.startswith("fp8") and not s.te_fp8 and (name != "fp8_param_gather" or s.flags[name]):
            yield f"{name} is for FP8 training. Add te_fp8=True, or remove it."


@check
def experts_fit(s: Settings) -> Iterator[str]:
    if s.num_experts is None:
        for name in sorted(s.explicit):
            if name.startswith("moe_") and (getattr(s, name) if name in KEYWORDS else s.flags[name]):
                yield f"{name} is for a model with experts. Add num_experts, or remove it."
        if s.ep > 1:
            yield f"ep={s.ep} needs a model with experts. Add num_experts, or use ep=1."
        return
    if s.num_experts % s.ep:
        yield f"num_experts={s.num_experts} cannot be split over ep={s.ep}. Use ep={one_of(divisors(s.num_experts))}."
    if (topk := s.moe_router_topk or 2) > s.num_experts:
        yield f"moe_router_topk={topk} is above num_experts={s.num_experts}. Lower moe_router_topk."
    groups, chosen = s.flags.get("moe_router_num_groups"), s.flags.get("moe_router_group_topk")
    if chosen and (not groups or s.num_experts % groups or chosen > groups):
        yield (
            f"moe_router_group_topk={chosen} needs at least as many moe_router_num_groups, which divide "
            f"num_experts={s.num_experts}, and that is {groups}. Change one of them."
        )
    elif chosen and groups and topk // chosen > s.num_experts // groups:
        yield (
            f"moe_router_group_topk={chosen} leaves a token {chosen * s.num_experts // groups} experts to choose from, "
            f"and moe_router_topk is {topk}. Raise the one, or lower the other."
        )
    if s.tp > 1 and not s.sp:
        yield f"Experts with tp={s.tp} need sequence parallelism. Use sp=True and a seq_length that tp divides."


@check
def experts_can_have_biases(s: Settings) -> Iterator[str]:
    if not s.num_experts or s.disable_bias_linear:
        return
    if s.flags.get("moe_shared_expert_intermediate_size"):
        yield (
            "A shared expert has no biases, and disable_bias_linear=False. "
            "Remove that, or moe_shared_expert_intermediate_size."
        )
    if s.flags.get("expert_tensor_parallel_size", s.tp) > 1:
        yield "Experts with biases (disable_bias_linear=False) cannot be split. Use expert_tensor_parallel_size=1."


@check
def first_weights_come_from_somewhere(s: Settings) -> Iterator[str]:
    """Whether `save` holds any is known only at the start."""
    has_a_source = s.own_model or s.load or s.pretrained_checkpoint or s.save
    if not s.flags.get("perform_initialization", True) and not has_a_source:
        yield NO_FIRST_WEIGHTS


@check
def names_are_known_to_megatron(s: Settings) -> Iterator[str]:
    for name in ("tokenizer_type", "moe_router_load_balancing_type"):
        flag, value = megatron_flags()[name], getattr(s, name)
        try:
            flag.arg_value(value or flag.default)
        except ValueError:
            yield f"{name}={value!r} is not valid. Give {flag.expected}."


@check
def tokenizer_is_named(s: Settings) -> Iterator[str]:
    if s.tokenizer_type == "HuggingFaceTokenizer" and s.tokenizer_model is None:
        yield "tokenizer_model is required. Give a hub id such as 'openai-community/gpt2', a folder or a file."
    if s.tokenizer_type == "NullTokenizer" and "vocab_size" not in s.flags:
        yield "tokenizer_type='NullTokenizer' has no size of its own. Add vocab_size."


@check
def data_keywords_agree(s: Settings) -> Iterator[str]:
    held_out = [name for name in ("valid_data_path", "test_data_path") if getattr(s, name)]
    if s.mock_data and (s.data_path or held_out):
        yield "mock_data=True would ignore the data that you named. Remove mock_data, or the data."
    if s.split and s.mock_data and not s.own_data:
        yield "split needs data_path, and this run is on mock data. Add data_path, or remove split."
    if s.split and held_out:
        yield f"split and {held_out[0]} both name held-out data. Keep one of them."
    if not s.own_data and not s.mock_data and s.data_path is None:
        yield "There is no training data. Add data_path, or use mock_data=True alone."
    if not s.own_data and s.dataloader_type == "external":
        yield "dataloader_type='external' needs a dataset provider that returns iterators. Remove it, or add one."


@check
def data_path_is_well_formed(s: Settings) -> Iterator[str]:
    if s.data_path is not None:
        data_paths.weighted_prefixes(s.data_path)
    yield from ()


@check
def held_out_data_is_well_formed(s: Settings) -> Iterator[str]:
    data_paths.split_shares(s.split)
    data_paths.named_prefixes("valid", s.valid_data_path)
    data_paths.named_prefixes("test", s.test_data_path)
    yield from ()


@check
def flags_have_a_reader(s: Settings) -> Iterator[str]:
    for name in s.flags:
        if reach_of(name) is Reach.OWN_MODEL and not s.own_model:
            yield f"{name} is not read by the built-in model provider. Remove it, or bring a model_provider."
        if reach_of(name) is Reach.OWN_DATA and not s.own_data:
            yield f"{name} is not read by the built-in dataset provider. Remove it, or bring your own provider."


@check
def kernels_carry_out_the_flags(s: Settings) -> Iterator[str]:
    if s.transformer_impl != "local":
        return
    needs_te = [
        name
        for name, value in s.flags.items()
        if reach_of(name) is Reach.TE and value != megatron_flags()[name].default
    ]
    if s.moe_token_dispatcher_type == "flex":
        needs_te.append("moe_token_dispatcher_type='flex'")
    if s.cuda_graphs == "transformer_engine":
        needs_te.append("cuda_graph_impl='transformer_engine'")
    elif s.cuda_graphs and s.num_experts:
        needs_te.append("A CUDA graph of experts")  # ours copy their sizes from the host
    needs_te += [f"{name}='fp16'" for name in ("exp_avg_dtype", "exp_avg_sq_dtype") if s.flags.get(name) == "fp16"]
    for name in needs_te:
        yield (
            f"{name} is carried out by Transformer Engine alone, and this run uses the `local` kernels. "
            "Remove it, or run with transformer_impl='transformer_engine' on a GPU."
        )


def shape_problems(s: Settings) -> Iterator[str]:
    """Whether the model can be split as the keywords say."""
    of_tp = (tp_divides_heads, tp_divides_ffn, muon_has_whole_matrices)
    for each in (*of_tp, sequence_can_be_split, stages_divide_layers, experts_fit, experts_can_have_biases):
        yield from each(s)


def missing_data(s: Settings) -> Iterator[str]:
    """Not among `CHECKS`: a script may make its data between the constructor and `run()`."""
    if s.own_data:
        return
    if s.data_path is not None:
        for prefix, _ in data_paths.weighted_prefixes(s.data_path):
            yield from data_paths.missing_source("data_path", prefix)
    for kind, value in (("valid", s.valid_data_path), ("test", s.test_data_path)):
        for prefix in data_paths.named_prefixes(kind, value).values():
            yield from data_paths.missing_source(f"{kind}_data_path", prefix)


def layout_problems(s: Settings, world_size: int) -> Iterator[str]:
    """What does not fit this number of processes."""
    replica = s.tp * s.pp * s.cp
    processes = f"{world_size} process{'es' if world_size > 1 else ''}"
    if world_size % replica:
        yield (
            f"tp={s.tp}, pp={s.pp} and cp={s.cp} need a multiple of {replica} processes, but this job has "
            f"{processes}. Start it with `torchrun --nproc_per_node {replica}`, or change the layout."
        )
        return
    expert_tp = s.flags.get("expert_tensor_parallel_size", s.tp)
    if world_size % (expert_replica := expert_tp * s.ep * s.pp):
        yield (
            f"ep={s.ep}, expert_tensor_parallel_size={expert_tp} and pp={s.pp} need a multiple of "
            f"{expert_replica} processes, but this job has {processes}. Change one of them."
        )
    if s.flags.get("use_tp_pp_dp_mapping") and s.pp > 1 and expert_replica != replica:
        yield (
            f"use_tp_pp_dp_mapping=True needs ep times expert_tensor_parallel_size to equal tp times cp, which is "
            f"{s.tp * s.cp}. Change one of them."
        )
    instances = s.flags.get("num_distributed_optimizer_instances", 1)
    for replicas in {world_size // (s.tp * s.pp), world_size // expert_replica} if instances > 1 else ():
        if replicas % instances:
            yield f"num_distributed_optimizer_instances={instances} does not divide the {replicas} replicas. Lower it."
    at_once = s.micro_batch_size * (world_size // replica)
    below = s.global_batch_size // at_once * at_once
    if below != s.global_batch_size:
        yield (
            f"global_batch_size={s.global_batch_size} is not a multiple of micro_batch_size="
            f"{s.micro_batch_size} times {world_size // replica} data-parallel replicas. "
            f"Use global_batch_size={one_of(size for size in (below, below + at_once) if size)}."
        )
    elif _has_chunks(s):
        yield from _micro_batches_fill_their_groups(s, at_once)


def _has_chunks(s: Settings) -> bool:
    size, stages = s.flags.get("num_layers_per_virtual_pipeline_stage"), s.flags.get("pipeline_model_parallel_layout")
    return s.chunks > 1 or bool(size and size * s.pp < s.num_layers) or str(stages).count("|") >= s.pp


def _micro_batches_fill_their_groups(s: Settings, at_once: int) -> Iterator[str]:
    count, group = s.global_batch_size // at_once, s.flags.get("microbatch_group_size_per_vp_stage", s.pp)
    size = f"pp={s.pp}" if group == s.pp else f"microbatch_group_size_per_vp_stage={group}"
    if group < s.pp:
        yield f"{size} is below pp={s.pp}. Raise it."
    elif count < group or 0 < count % group < s.pp:
        yield (
            f"An interleaved pipeline takes micro-batches in groups of {size}, and global_batch_size="
            f"{s.global_batch_size} gives {count}. Use a multiple of {at_once * group}."
        )
