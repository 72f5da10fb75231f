"""Checks that the model, the sequence and the batch can be split over the ranks."""

from collections.abc import Iterator
from math import gcd, isqrt

from pretrain_engine.config.errors import one_of
from pretrain_engine.config.keywords import KEYWORDS, Settings

UNEVEN_ENDS = ("decoder_first_pipeline_num_layers", "decoder_last_pipeline_num_layers")
_OWN_STAGES = ("pipeline_model_parallel_layout", "hybrid_layer_pattern")


def divisors(number: int) -> list[int]:
    low = [n for n in range(1, isqrt(number) + 1) if number % n == 0]
    return sorted({*low, *(number // n for n in low)})


def tp_divides_heads(s: Settings) -> Iterator[str]:
    if s.num_attention_heads % s.tp:
        yield (
            f"num_attention_heads={s.num_attention_heads} cannot be split over tp={s.tp}. "
            f"Use tp={one_of(divisors(s.num_attention_heads))}."
        )
    elif s.num_query_groups % s.tp and s.tp % s.num_query_groups:
        usable = divisors(gcd(s.num_attention_heads, s.num_query_groups))
        yield f"num_query_groups={s.num_query_groups} cannot be split over tp={s.tp}. Use tp={one_of(usable)}."


def tp_divides_ffn(s: Settings) -> Iterator[str]:
    if s.ffn_hidden_size % s.tp:
        yield f"ffn_hidden_size={s.ffn_hidden_size} cannot be split over tp={s.tp}. Use a multiple of {s.tp}."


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


def micro_batches_fill_the_batch(s: Settings) -> Iterator[str]:
    if s.global_batch_size % s.micro_batch_size:
        yield (
            f"global_batch_size={s.global_batch_size} is not a multiple of micro_batch_size="
            f"{s.micro_batch_size}. Use micro_batch_size={one_of(divisors(s.global_batch_size)[:12])}."
        )


def muon_has_whole_matrices(s: Settings) -> Iterator[str]:
    if s.optimizer == "muon" and max(s.tp, s.flags.get("expert_tensor_parallel_size", 1)) > 1:
        yield (
            "optimizer='muon' needs whole matrices, and tensor parallelism splits them. "
            "Use tp=1 with pp, cp or ep, or optimizer='adam'."
        )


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


def shape_problems(s: Settings) -> Iterator[str]:
    """Whether the model can be split as the keywords say."""
    of_tp = (tp_divides_heads, tp_divides_ffn, muon_has_whole_matrices)
    for each in (*of_tp, sequence_can_be_split, stages_divide_layers, experts_fit, experts_can_have_biases):
        yield from each(s)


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
