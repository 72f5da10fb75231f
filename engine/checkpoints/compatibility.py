"""Whether a run may continue from a checkpoint, and what has changed since."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pretrain_engine.checkpoints.description import Description
from pretrain_engine.config.keywords import Settings

# What decides the model's tensors. Other keywords may change between the parts of a run.
_SHAPE = """
    num_layers hidden_size ffn_hidden_size num_attention_heads num_query_groups kv_channels swiglu normalization
    untie_embeddings_and_output_weights disable_bias_linear add_qkv_bias qk_layernorm position_embedding_type
    layernorm_zero_centered_gamma num_experts moe_ffn_hidden_size moe_layer_freq
    moe_shared_expert_intermediate_size vocab_size
""".split()
_FRESH_START = "or give `save` a new folder to start afresh"


def _changed(saved: Description, settings: Settings) -> dict[str, tuple[Any, Any]]:
    before, now = saved.keywords, settings.as_keywords()
    return {name: (before.get(name), now.get(name)) for name in before | now if before.get(name) != now.get(name)}


def changes(saved: Description, settings: Settings) -> list[str]:
    return [f"{name} {before!r} -> {now!r}" for name, (before, now) in _changed(saved, settings).items()]


def model_problems(
    folder: Path, saved: Description, settings: Settings, tokenizer: dict[str, Any] | None
) -> Iterator[str]:
    for name, (before, now) in _changed(saved, settings).items():
        spells_out = before is None and now == saved.model.get(name)  # what the default was anyway
        if name in _SHAPE and (before or now) and not spells_out:
            yield f"{name}={now!r}, but {folder} was trained with {name}={before!r}. Change it back, {_FRESH_START}."
    if saved.tokenizer and tokenizer and saved.tokenizer["fingerprint"] != tokenizer["fingerprint"]:
        yield (
            f"The tokenizer {tokenizer['name']} is not the one that {folder} was trained with. "
            f"Use the copy in {folder / 'tokenizer'}, {_FRESH_START}."
        )


def data_problems(folder: Path, saved: Description, settings: Settings, data: dict[str, Any]) -> Iterator[str]:
    """`data` is the present training data, in the form of `Description.data`."""
    if settings.allow_data_change:
        return
    fix = f"Change it back, pass allow_data_change=True, {_FRESH_START}."
    changed = _changed(saved, settings)
    for name in ("seed", "seq_length"):
        if name in changed:
            yield f"{name}={changed[name][1]} gives other samples than {name}={changed[name][0]} in {folder}. {fix}"
    if data_identity(saved.data) != data_identity(data):
        before, now = _in_words(saved.data), _in_words(data)
        how = f"was {before}, and is now {now}" if before != now else f"({now}) has another content or split now"
        yield f"The training data of {folder} {how}. {fix}"


def data_identity(data: dict[str, Any]) -> Any:
    """Equal for the same data, whatever its place, its weights and its position."""
    return sorted(source["key"] for source in data.get("sources", [])), data.get("length")


def _in_words(data: dict[str, Any]) -> str:
    if "sources" in data:
        return ", ".join(source["name"] for source in data["sources"])
    return f"a dataset of {data['length']:,} samples" if "length" in data else "an external iterator"
