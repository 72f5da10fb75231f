"""Checks that the keywords of the model and its training agree.

Each yields its problems, so that all are reported together, in the order of `CHECKS`.
"""

from collections.abc import Callable, Iterator

from pretrain_engine.config import data_checks, layout_checks
from pretrain_engine.config.errors import Problem, one_of
from pretrain_engine.config.flag_checks import flags_are_in_range, flags_have_their_switch
from pretrain_engine.config.flag_policy import reach_of
from pretrain_engine.config.flags import megatron_flags
from pretrain_engine.config.keywords import Settings
from pretrain_engine.config.layout_checks import divisors
from pretrain_engine.config.table.rows import Reach

type Check = Callable[[Settings], Iterator[Problem]]

NO_FIRST_WEIGHTS = Problem(
    "perform_initialization=False leaves the weights unset, and no checkpoint gives any.",
    "Remove it, or add pretrained_checkpoint.",
    keywords=["perform_initialization"],
)


def heads_divide_hidden_size(s: Settings) -> Iterator[Problem]:
    if "kv_channels" not in s.flags and s.hidden_size % s.num_attention_heads:
        yield Problem(
            f"hidden_size={s.hidden_size} cannot be split into num_attention_heads={s.num_attention_heads}.",
            "Use a multiple, or give the size of a head as kv_channels.",
            keywords=["hidden_size", "num_attention_heads"],
        )


def rope_has_pairs(s: Settings) -> Iterator[Problem]:
    head = s.flags.get("kv_channels", s.hidden_size / s.num_attention_heads)
    if s.position_embedding_type in ("rope", "yarn") and head % 2 == 1:
        yield Problem(
            f"RoPE needs an even head size, and this one is {int(head)}.", "Change hidden_size or kv_channels."
        )


def groups_divide_heads(s: Settings) -> Iterator[Problem]:
    heads, groups = s.num_attention_heads, s.num_query_groups
    if heads % groups:
        yield Problem(
            f"num_attention_heads={heads} cannot be shared among num_query_groups={groups}.",
            f"Use num_query_groups={one_of(divisors(heads))}.",
            keywords=["num_attention_heads", "num_query_groups"],
        )
    elif not s.group_query_attention and groups != heads:
        yield Problem(
            f"group_query_attention=False contradicts num_query_groups={groups}.",
            "Remove one of them.",
            keywords=["group_query_attention", "num_query_groups"],
        )


def positions_cover_the_sequence(s: Settings) -> Iterator[Problem]:
    if s.seq_length > s.max_position_embeddings:
        fix = f"Raise max_position_embeddings to {s.seq_length}."
        if "max_position_embeddings" in s.inherited:
            fix = "The checkpoint has learned no later position, so lower seq_length."
        yield Problem(
            f"seq_length={s.seq_length} is beyond max_position_embeddings={s.max_position_embeddings}.",
            fix,
            keywords=["seq_length", "max_position_embeddings"],
        )


def position_keywords_agree(s: Settings) -> Iterator[Problem]:
    kind = s.position_embedding_type
    if kind == "learned_absolute" and s.no_position_embedding:
        yield Problem(
            f"no_position_embedding=True contradicts position_embedding_type={kind!r}.",
            "Remove one of them.",
            keywords=["no_position_embedding", "position_embedding_type"],
        )
    if kind not in ("rope", "yarn"):
        for name in sorted(s.explicit):
            if name.startswith(("rotary_", "use_rotary_", "use_rope_")):
                yield Problem(
                    f"{name} is for RoPE, but position_embedding_type={kind!r}.",
                    "Remove one of them.",
                    keywords=[name, "position_embedding_type"],
                )
    elif s.reset_position_ids and not s.reset_attention_mask:
        yield Problem(
            "reset_position_ids=True alone changes nothing under RoPE, which sees only distances.",
            "Add reset_attention_mask=True, or remove it.",
            keywords=["reset_position_ids"],
        )


def yarn_stands_alone(s: Settings) -> Iterator[Problem]:
    if s.position_embedding_type != "yarn":
        return
    if s.flags.get("rotary_interleaved"):
        yield Problem(
            "Megatron's YaRN cannot carry out rotary_interleaved=True.",
            "Remove it, or use plain RoPE.",
            keywords=["rotary_interleaved"],
        )
    for name in ("rotary_percent", "use_rope_scaling", "rotary_seq_len_interpolation_factor"):
        if (value := s.flags.get(name)) and value != megatron_flags()[name].default:
            yield Problem(
                f"Megatron's YaRN would ignore {name}={value}.",
                "For a longer context, use position_embedding_type='rope' with a larger rotary_base or with "
                "use_rope_scaling=True.",
                keywords=[name],
            )


def rope_scaling_has_a_range(s: Settings) -> Iterator[Problem]:
    if (low := s.rope_low_freq_factor or 1) >= (high := s.rope_high_freq_factor or 4):
        yield Problem(
            f"rope_low_freq_factor={low} must be below rope_high_freq_factor={high}.",
            "Change one of them.",
            keywords=["rope_low_freq_factor", "rope_high_freq_factor"],
        )


def warm_up_ends_before_the_decay(s: Settings) -> Iterator[Problem]:
    if (s.lr_warmup_iters or 0) >= s.lr_decay_iters:
        yield Problem(
            f"lr_warmup_iters={s.lr_warmup_iters} does not end before the decay does, at "
            f"lr_decay_iters={s.lr_decay_iters}.",
            "Shorten the warm-up, or raise lr_decay_iters.",
            keywords=["lr_warmup_iters", "lr_decay_iters"],
        )
    if s.lr_warmup_iters and "lr_warmup_fraction" in s.flags:
        yield Problem(
            "lr_warmup_iters and lr_warmup_fraction both set the warm-up.",
            "Keep one of them.",
            keywords=["lr_warmup_iters", "lr_warmup_fraction"],
        )


def rates_are_ordered(s: Settings) -> Iterator[Problem]:
    if s.min_lr > s.lr:
        yield Problem(f"min_lr={s.min_lr} is above lr={s.lr}.", "Lower min_lr, or raise lr.", keywords=["min_lr", "lr"])


def optimizer_keywords_agree(s: Settings) -> Iterator[Problem]:
    for needed in ("use_distributed_optimizer", "overlap_grad_reduce"):
        if s.overlap_param_gather and not getattr(s, needed):
            yield Problem(
                f"overlap_param_gather=True needs {needed}=True.",
                "Change one of them.",
                keywords=["overlap_param_gather", needed],
            )
    if s.optimizer != "adam" and s.use_distributed_optimizer:
        yield Problem(
            "use_distributed_optimizer=True needs optimizer='adam'.",
            "Change one of them.",
            keywords=["use_distributed_optimizer", "optimizer"],
        )
    if s.optimizer != "adam" and s.optimizer_cpu_offload:
        yield Problem(
            f"optimizer_cpu_offload=True is for AdamW's moments, and optimizer={s.optimizer!r}.",
            "Change one of them.",
            keywords=["optimizer_cpu_offload", "optimizer"],
        )


def one_precision_and_activation(s: Settings) -> Iterator[Problem]:
    if s.bf16 and s.fp16:
        yield Problem("bf16=True and fp16=True exclude each other.", "Keep one of them.", keywords=["bf16", "fp16"])
    chosen = [name for name in ("swiglu", "openai_gelu") if getattr(s, name)]
    if len(chosen := chosen + [name for name in ("squared_relu", "quick_geglu") if s.flags.get(name)]) > 1:
        yield Problem(f"{chosen[0]}=True and {chosen[1]}=True exclude each other.", "Keep one of them.")
    for name in s.flags:
        if name.startswith("fp8") and not s.te_fp8 and (name != "fp8_param_gather" or s.flags[name]):
            yield Problem(f"{name} is for FP8 training.", "Add te_fp8=True, or remove it.", keywords=[name])


def first_weights_come_from_somewhere(s: Settings) -> Iterator[Problem]:
    """Whether `save` holds any is known only at the start."""
    has_a_source = s.own_model or s.load or s.pretrained_checkpoint or s.save
    if not s.flags.get("perform_initialization", True) and not has_a_source:
        yield NO_FIRST_WEIGHTS


def names_are_known_to_megatron(s: Settings) -> Iterator[Problem]:
    for name in ("tokenizer_type", "moe_router_load_balancing_type"):
        flag, value = megatron_flags()[name], getattr(s, name)
        try:
            flag.arg_value(value or flag.default)
        except ValueError:
            yield Problem(f"{name}={value!r} is not valid.", f"Give {flag.expected}.", keywords=[name])


def flags_have_a_reader(s: Settings) -> Iterator[Problem]:
    for name in s.flags:
        if reach_of(name) is Reach.OWN_MODEL and not s.own_model:
            yield Problem(
                f"{name} is not read by the built-in model provider.",
                "Remove it, or bring a model_provider.",
                keywords=[name],
            )
        if reach_of(name) is Reach.OWN_DATA and not s.own_data:
            yield Problem(
                f"{name} is not read by the built-in dataset provider.",
                "Remove it, or bring your own provider.",
                keywords=[name],
            )


def kernels_carry_out_the_flags(s: Settings) -> Iterator[Problem]:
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
        yield Problem(
            f"{name} is carried out by Transformer Engine alone, and this run uses the `local` kernels.",
            "Remove it, or run with transformer_impl='transformer_engine' on a GPU.",
            keywords=[name],
        )


CHECKS: list[Check] = [
    flags_are_in_range,
    flags_have_their_switch,
    heads_divide_hidden_size,
    rope_has_pairs,
    groups_divide_heads,
    layout_checks.tp_divides_heads,
    layout_checks.tp_divides_ffn,
    layout_checks.sequence_can_be_split,
    layout_checks.stages_divide_layers,
    layout_checks.micro_batches_fill_the_batch,
    positions_cover_the_sequence,
    position_keywords_agree,
    yarn_stands_alone,
    rope_scaling_has_a_range,
    warm_up_ends_before_the_decay,
    rates_are_ordered,
    optimizer_keywords_agree,
    layout_checks.muon_has_whole_matrices,
    one_precision_and_activation,
    layout_checks.experts_fit,
    layout_checks.experts_can_have_biases,
    first_weights_come_from_somewhere,
    names_are_known_to_megatron,
    data_checks.tokenizer_is_named,
    data_checks.data_keywords_agree,
    data_checks.data_path_is_well_formed,
    data_checks.held_out_data_is_well_formed,
    flags_have_a_reader,
    kernels_carry_out_the_flags,
]
