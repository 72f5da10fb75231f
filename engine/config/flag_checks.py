"""Checks of Megatron's further flags, which it would ignore, or fail on only once the model is built."""

from collections.abc import Iterator, Mapping
from typing import Any

from pretrain_engine.config import value_types
from pretrain_engine.config.flag_policy import matches
from pretrain_engine.config.flags import megatron_flags
from pretrain_engine.config.keywords import KEYWORDS, Settings
from pretrain_engine.config.layer_patterns import layer_pattern

_SWITCHES = {  # flags, and the keyword and value without which nothing reads them
    "rope_scaling_factor rope_*_freq_factor rope_original_*": ("use_rope_scaling", True),
    "yarn_* rotary_scaling_factor mscale*": ("position_embedding_type", "yarn"),
    "mup_*": ("use_mup", True),
    "lr_wsd_*": ("lr_decay_style", "WSD"),
    "sgd_*": ("optimizer", "sgd"),
    "adam_*": ("optimizer", "adam"),
    "muon_*": ("optimizer", "muon"),
    "recompute_method recompute_num_layers": ("recompute_granularity", "full"),
    "recompute_modules": ("recompute_granularity", "selective"),
    "moe_router_bias_update_rate": ("moe_router_enable_expert_bias", True),
    "manual_gc_*": ("manual_gc", True),
    "exp_avg_*": ("use_precision_aware_optimizer", True),
    "delay_wgrad_compute": ("overlap_moe_expert_parallel_comm", True),
    "loss_scale initial_loss_scale min_loss_scale loss_scale_window hysteresis": ("fp16", True),
}
_RANGES = {
    "adam_beta* sgd_momentum": value_types.Probability,
    "adam_eps layernorm_epsilon rope_scaling_factor": value_types.Positive,
    "rotary_percent": value_types.Share,
    "kv_channels vocab_size make_vocab_size_divisible_by moe_ffn_hidden_size": value_types.Count,
}


def lacks_its_switch(name: str, given: Mapping[str, Any]) -> str | None:
    """The keyword and value without which nothing reads that one, if they are not among the `given`."""
    for patterns, (switch, needed) in _SWITCHES.items():
        if not matches(name, patterns) or (needed == "yarn" and given.get("multi_latent_attention")):  # has its own
            continue
        usual = KEYWORDS[switch].default if switch in KEYWORDS else None
        if switch == "recompute_granularity" and given.get("recompute_activations"):  # the older spelling
            usual = "selective"
        if given.get(switch, usual) not in (needed, "muon" if needed == "adam" else needed):  # which has an AdamW too
            return f"{switch}={needed!r}"
    return None


def flags_have_their_switch(s: Settings) -> Iterator[str]:
    switches = {name: getattr(s, name) for name in ("position_embedding_type", "lr_decay_style", "optimizer", "fp16")}
    given = s.flags | switches
    for name in sorted(s.explicit):
        is_usual = name not in KEYWORDS and s.flags[name] == megatron_flags()[name].default
        if not is_usual and (switch := lacks_its_switch(name, given)):
            yield f"{name} has no effect without {switch}. Add that, or remove {name}."
    for name in ("cuda_graph_modules", "cuda_graph_warmup_steps"):
        if s.flags.get(name) not in (None, [], megatron_flags()[name].default) and not s.cuda_graphs:
            yield f"{name} has no effect without cuda_graph_impl. Add that, or remove {name}."
    if ("start_weight_decay" in given or "end_weight_decay" in given) and "weight_decay_incr_style" not in given:
        yield "A changing weight decay needs all of start_weight_decay, end_weight_decay and weight_decay_incr_style."


def flags_are_in_range(s: Settings) -> Iterator[str]:
    for name, value in s.flags.items():
        for annotation in (annotation for patterns, annotation in _RANGES.items() if matches(name, patterns)):
            try:
                value_types.convert(annotation, value)
            except ValueError:
                yield f"{name}={value!r} is not valid. Give {value_types.describe(annotation)}."
    for name in ("moe_layer_freq", "window_attn_skip_freq"):
        if (pattern := layer_pattern(s.flags.get(name, 1))) is None:
            yield f"{name}={s.flags[name]!r} is not valid. Give a period from 1, or a 0 or 1 for each layer."
        elif isinstance(pattern, list) and len(pattern) != s.num_layers:
            yield f"{name} has {len(pattern)} entries for num_layers={s.num_layers}. Give one a layer."
    window = s.flags.get("window_size", "")
    if not isinstance(window, str) and not (isinstance(window, list) and list(map(type, window)) == [int, int]):
        yield f"window_size={window!r} is not valid. Give the keys before and after a token, such as [4095, 0]."
