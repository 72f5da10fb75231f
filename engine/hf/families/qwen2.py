"""Qwen2: a Llama with biases on query, key and value, and a sliding window in the layers that it names."""

from pretrain_engine.hf.families import llama, mistral
from pretrain_engine.hf.family import Family
from pretrain_engine.hf.links import Fields, Link, Untranslatable, always
from pretrain_engine.hf.rope import rope
from pretrain_engine.models.part import Model

_KINDS = ("full_attention", "sliding_attention")


def _read_window(config: Fields) -> Model:
    unknown = set(config["layer_types"]) - set(_KINDS)
    if unknown:
        raise Untranslatable(f"layer_types with {min(unknown)!r} (supported: {' and '.join(_KINDS)})")
    windowed = list(map(_KINDS.index, config["layer_types"]))
    if any(windowed):
        return mistral.WINDOW.read(config) | {"window_attn_skip_freq": windowed}
    return {}


def _write_window(model: Model) -> Fields:
    windowed = model["window_attn_skip_freq"] or [bool(model["window_size"])] * model["num_layers"]
    return mistral.WINDOW.write(model) | {
        "use_sliding_window": any(windowed),
        "max_window_layers": [*windowed, True].index(True),
        "layer_types": [_KINDS[each] for each in windowed],
    }


WINDOW = Link(("sliding_window", "use_sliding_window", "max_window_layers", "layer_types"), _read_window, _write_window)

FAMILY = Family(
    "qwen2",
    "Qwen2ForCausalLM",
    (*llama.LINKS, rope(), WINDOW, always(add_qkv_bias=True)),
    llama.TENSORS,
    llama.TRAINING,
)
