"""The model of one of our checkpoints, as keywords. Imports no torch."""

from typing import Any, Protocol

from pretrain_engine.config.model_keywords import Model, differing, of_the_model

PROVENANCE = "hugging_face"  # the key, among the architecture's facts, of what a published ancestor passed on

_RENAMED = {
    "num_moe_experts": "num_experts",
    "yarn_rotary_scaling_factor": "rotary_scaling_factor",
    "yarn_mscale": "mscale",
    "yarn_mscale_all_dim": "mscale_all_dim",
}
_ACTIVATIONS = {  # by the function's name and whether it is gated
    ("silu", True): "swiglu",
    ("gelu_tanh", False): "openai_gelu",
    ("squared_relu", False): "squared_relu",
    ("quick_gelu", True): "quick_geglu",
    ("gelu", False): None,
}


class Described(Protocol):
    """These fields of a checkpoint's `CheckpointMetadata`, which a run has before it saves one."""

    @property
    def model(self) -> dict[str, Any]: ...

    @property
    def keywords(self) -> dict[str, Any]: ...

    @property
    def tokenizer(self) -> dict[str, Any] | None: ...


def beyond_keywords(saved: Described) -> list[str]:
    """What the model has that the built-in provider cannot build."""
    return facts_beyond_keywords(saved.model)


def facts_beyond_keywords(facts: dict[str, Any]) -> list[str]:
    found = [f"the module {name}" for name in facts["own_modules"]]
    if facts["class"] != "GPTModel" and facts["class"] not in facts["own_modules"]:
        found.append(f"the class {facts['class']}")
    if (facts["activation"], facts["gated_linear_unit"]) not in _ACTIVATIONS:
        found.append(f"the {'gated ' * facts['gated_linear_unit']}activation {facts['activation']}")
    by_hand = ("apply_residual_connection_post_layernorm", *(() if facts["use_mup"] else ["softmax_scale"]))
    return found + [f"{name}={facts[name]}" for name in by_hand if facts[name]]


def as_built(saved: Described) -> Model:
    """For a model with nothing `beyond_keywords`. A provider may have built another than its keywords say."""
    facts: dict[str, Any] = {_RENAMED.get(name, name): value for name, value in saved.model.items()}
    activation = _ACTIVATIONS[facts["activation"], facts["gated_linear_unit"]]
    facts |= {name: name == activation for name in _ACTIVATIONS.values() if name}
    facts |= {
        "disable_bias_linear": not facts["add_bias_linear"],
        "untie_embeddings_and_output_weights": not facts["tied_embeddings"],
        "use_rope_scaling": bool(facts["rope_scaling_factor"]),
    }
    return of_the_model(saved.keywords | facts)


def for_the_built_in_provider(saved: Described) -> Model:
    """The run's own keywords, wherever they describe what it built."""
    stated = of_the_model(saved.keywords)
    if beyond_keywords(saved):
        return stated
    built = as_built(saved)
    vocabulary = {"vocab_size": (saved.tokenizer or built)["vocab_size"]}
    return built if differing(vocabulary | stated, built) else stated
