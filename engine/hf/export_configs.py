"""The config and the generation config of an export."""

from typing import Any

import torch

from pretrain_engine.config.errors import ConfigError, Problem
from pretrain_engine.data.tokenizer import stop_ids
from pretrain_engine.hf.family import Family
from pretrain_engine.hf.rope import in_older_spelling
from pretrain_engine.models import facts as model_facts
from pretrain_engine.models.part import Model


def contents(
    tokenizer: Any, saved: model_facts.Described, family: Family, model: Model, dtype: torch.dtype
) -> dict[str, Any]:
    """Each file's content, by its name. `tokenizer` is transformers' own."""
    ids = {"bos_token_id": None, "eos_token_id": None}
    if saved.tokenizer:
        ids = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": saved.tokenizer["eod"]}
    generation: dict[str, Any] = {name: value for name, value in ids.items() if value is not None}
    generation |= saved.model.get(model_facts.PROVENANCE, {}).get("generation_config", {})
    generation.pop("_from_model_config", None)
    ends = generation.get("eos_token_id", [])
    ends = ends if isinstance(ends, list) else [ends]
    ends_of_turn = [each for each in stop_ids(tokenizer) if each not in ends] if saved.tokenizer else []
    if ends_of_turn:
        generation["eos_token_id"] = [*ends, *ends_of_turn]
    ids |= {name: generation[name] for name in (*ids, "pad_token_id") if name in generation}
    stated = {field: saved.keywords.get(name) for field, name in family.training.items()}
    training = {field: value for field, value in stated.items() if isinstance(value, float)}
    precision = str(dtype).removeprefix("torch.")
    if family.config({}).pad_token_id is not None:  # the publisher's id, which is no padding in this vocabulary
        ids.setdefault("pad_token_id", None)
    fields = family.write(model) | ids | training | {"architectures": [family.class_name], "dtype": precision}
    try:
        config = family.config(fields).to_diff_dict()
    except Exception as error:  # its checks raise several kinds
        reason = " ".join(str(error).split())
        raise ConfigError(
            Problem(f"transformers' {family.class_name} refuses this model's shape ({reason}).")
        ) from error
    # Older versions and other programs know some fields only by the names that we wrote.
    config = fields | config | in_older_spelling(config) | {"torch_dtype": precision}
    return {"config.json": config, "generation_config.json": generation}
