"""Defaults that depend on other keywords. A default never contradicts what the user said."""

from typing import Any

from pretrain_engine.config.keywords import KEYWORDS
from pretrain_engine.config.table.conditions import BALANCING_LOSSES

DATA_KEYWORDS = ("data_path", "valid_data_path", "test_data_path")
_BALANCING_WEIGHT = 0.01  # the Switch Transformer's


def dependent_defaults(given: dict[str, Any], own_data: bool) -> dict[str, Any]:
    """The defaults that give way to the `given` values."""
    usual = {name: KEYWORDS[name].default for name in ("lr", "min_lr")}
    found: dict[str, Any] = {}

    if given.get("position_embedding_type") == "learned_absolute":
        found["no_position_embedding"] = False
    if any(given.get(name) for name in ("openai_gelu", "squared_relu", "quick_geglu", "geglu", "activation")):
        found["swiglu"] = False
    if given.get("multi_latent_attention"):
        found["group_query_attention"] = False
    if not (found | given).get("group_query_attention", True) and "num_attention_heads" in given:
        found["num_query_groups"] = given["num_attention_heads"]
    if given.get("attention_backend", "flash") != "flash":
        found["use_flash_attn"] = False

    has_softmax = given.get("moe_router_score_function", "softmax") == "softmax"
    if given.get("moe_router_topk") == 1 and has_softmax and given.get("moe_router_load_balancing_type") != "sinkhorn":
        found["moe_router_pre_softmax"] = True  # a softmax over the one chosen expert has no gradient

    found |= _balancing(given)

    has_biased_experts = given.get("num_experts") and not given.get("disable_bias_linear", True)
    if has_biased_experts and given.get("tp", 1) > 1:  # which cannot be split
        found["expert_tensor_parallel_size"] = 1

    if given.get("fp16"):
        found["bf16"] = False
    if "fp8" in given:
        found["te_fp8"] = True
    if given.get("te_fp8", "fp8" in given) and any(name.startswith(("fp8_margin", "fp8_amax_")) for name in given):
        found["fp8_recipe"] = "delayed"  # the only recipe that reads them

    if given.get("lr", usual["lr"]) < usual["min_lr"]:
        found["min_lr"] = given["lr"] / 10
    if given.get("min_lr", 0) > usual["lr"]:
        found["lr"] = given["min_lr"] * 10
    if "train_iters" in given and given.get("lr_warmup_iters", 0) >= given["train_iters"]:
        found["lr_decay_iters"] = given["lr_warmup_iters"] + 1  # a short trial of a long recipe

    if given.get("optimizer", "adam") not in ("adam", "muon"):
        found["use_distributed_optimizer"] = False
    if not all((found | given).get(name, True) for name in ("use_distributed_optimizer", "overlap_grad_reduce")):
        found["overlap_param_gather"] = False

    tp = given.get("tp", 1)
    if tp > 1 and given.get("seq_length", 0) % (tp * given.get("cp", 1)):
        found["sp"] = False
    if given.get("recompute_granularity") == "full":
        found |= {"recompute_method": "uniform", "recompute_num_layers": 1}
    if given.get("distribute_saved_activations"):
        found["sp"] = False

    found["profile_step_end"] = given.get("profile_step_start", KEYWORDS["profile_step_start"].default) + 2
    found["mock_data"] = not own_data and not any(name in given for name in DATA_KEYWORDS)
    return found


def _balancing(given: dict[str, Any]) -> dict[str, Any]:
    """Without any, a few experts take most tokens. Only the loss of each sequence is the same for any micro-batch."""
    if not given.get("num_experts") or "moe_aux_loss_coeff" in given:
        return {}
    kind = given.get("moe_router_load_balancing_type")
    if isinstance(kind, list):
        return {"moe_aux_loss_coeff": [_BALANCING_WEIGHT if each in BALANCING_LOSSES else 0.0 for each in kind]}
    if kind in BALANCING_LOSSES:
        return {"moe_aux_loss_coeff": _BALANCING_WEIGHT}
    if kind is None and not given.get("moe_router_enable_expert_bias"):
        return {"moe_router_load_balancing_type": "seq_aux_loss", "moe_aux_loss_coeff": _BALANCING_WEIGHT}
    return {}
