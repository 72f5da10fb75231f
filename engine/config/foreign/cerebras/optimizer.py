"""Cerebras' optimizers. Their defaults are not torch's."""

from pretrain_engine.config.errors import Problem
from pretrain_engine.config.foreign.section import Section


def translate(name: str, options: Section, *, corrects_bias: bool, reads_rate: bool = True) -> float:
    """`corrects_bias` is AdamW's default in that release. Returns the rate that holds without a scheduler."""
    job = options.job
    keywords = job.keywords
    rate: float = options.get("lr", float, 0.1)
    if reads_rate:
        rate = options.get("learning_rate", float, rate)
    keywords["weight_decay"] = options.get("weight_decay", float, options.get("weight_decay_rate", float, 0.0))
    options.require("adjust_learning_rate", None, "the engine gives parameters their own rates through `param_groups`")
    options.require("params", None, "the engine groups parameters through `param_groups`")
    kind = name.lower()
    if kind == "sgd":
        keywords |= {"optimizer": "sgd", "sgd_momentum": options.get("momentum", float, 0.0)}
    elif kind in ("adam", "adamw"):
        _adam(options, is_decoupled=kind == "adamw", corrects_bias=corrects_bias)
    else:
        job.refuse(f"The optimizer {name}", "the engine converts AdamW, Adam and SGD", "Bring it as `optimizer`.")
        options.pass_over()
    return rate


def _adam(options: Section, *, is_decoupled: bool, corrects_bias: bool) -> None:
    job = options.job
    keywords = job.keywords
    betas = options.get("betas", list, [options.get("beta1", float, 0.9), options.get("beta2", float, 0.999)])
    if len(betas) == 2:
        keywords["adam_beta1"], keywords["adam_beta2"] = betas
    else:
        job.lacks(Problem(f"{options.name('betas')}: {betas} is not valid.", "Give two numbers."))
    keywords["adam_eps"] = options.get("eps", float, 1e-6)
    if not options.get("correct_bias", bool, corrects_bias) and is_decoupled:  # their Adam always does
        name = options.name("correct_bias")
        job.refuse(f"{name}: false", "AdamW always corrects its moments' bias", f"Add {name}=true to the command.")
    if not is_decoupled and keywords["weight_decay"]:
        keywords["decoupled_weight_decay"] = False
        job.notes.append(
            "Cerebras' Adam adds the weight decay to the gradient. Remove decoupled_weight_decay for AdamW."
        )
