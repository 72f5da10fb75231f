"""The `key=value` arguments of `convert`: each is for the job's file, or else is one of our keywords."""

from collections.abc import Mapping, Sequence
from typing import Any

from pretrain_engine.config.assignments import read_assignments
from pretrain_engine.config.errors import ConfigError, Problem, raise_if_any
from pretrain_engine.config.flags import megatron_flags
from pretrain_engine.config.foreign import yaml_files
from pretrain_engine.config.foreign.interpolation import variables_of
from pretrain_engine.config.foreign.translation import Translation
from pretrain_engine.config.keywords import KEYWORDS
from pretrain_engine.config.recipes import Recipe
from pretrain_engine.config.spelling import read_keywords
from pretrain_engine.config.stages import RUN_LENGTHS

_REPLACES = dict.fromkeys([*RUN_LENGTHS, "stages"], " ".join(RUN_LENGTHS)) | {
    "bf16": "fp16",
    "fp16": "bf16",
    "mock_data": "data_path valid_data_path test_data_path split",
    "data_path": "mock_data",
    "valid_data_path": "split",
    "step_batch_size_schedule": "global_batch_size",
}


def split(arguments: Sequence[str]) -> dict[str, str]:
    """Hydra's `+key=value` adds a key. Here that needs no mark."""
    raise_if_any(
        Problem(f"{each!r} is not of the form key=value.", "Write, for example, data_dir=/data.")
        for each in arguments
        if not each.partition("=")[0] or "=" not in each
    )
    return {name.lstrip("+"): text for name, _, text in (each.partition("=") for each in arguments)}


def as_keywords(texts: dict[str, str]) -> dict[str, Any]:
    """Under their true names."""
    given = read_assignments([f"{name}={text}" for name, text in texts.items()])
    as_they_are = {name: value for name, value in given.items() if "." in name or value is None}
    read = read_keywords({name: value for name, value in given.items() if name not in as_they_are})
    raise_if_any(read.problems)
    return read.values | as_they_are


def is_ours(name: str) -> bool:
    return name in KEYWORDS or name in megatron_flags() or name.startswith(("launch.", "extra."))


def applied_to(tree: dict[str, Any], texts: dict[str, str]) -> dict[str, Any]:
    """Changes the tree, and returns the overrides that are our keywords."""
    ours = {}
    variables = variables_of(tree)
    for name, text in texts.items():
        first = name.partition(".")[0]
        if first in tree or first in variables:
            _set(tree, name, text)
        elif first in tree.get("training", ()):  # as NeMo's own files spell it
            _set(tree, f"training.{name}", text)
        elif is_ours(name):
            ours[name] = text
        else:
            cause = f"{name} is neither a key of the file, nor one that it refers to, nor a keyword."
            raise ConfigError(Problem(cause, "Check its spelling."))
    return as_keywords(ours)


def applied_to_keywords(job: Translation, overrides: Mapping[str, Any]) -> None:
    """What the job says in other words gives way to an override, and what merely followed a keyword follows it."""
    keywords = job.keywords
    overrides = dict(overrides)
    if "stages" in keywords and "stages" not in overrides:
        overrides.pop("train_iters", None)  # the stages have been cut to it
        for name in overrides.keys() & {"lr", "min_lr"}:
            cause = f"{name} would not reach the stages that the job's schedulers have become."
            job.problems.append(Problem(cause, "Override the schedulers' own keys."))
    for name in [name for name in overrides if overrides[name]]:
        for replaced in _REPLACES.get(name, "").split():
            keywords.pop(replaced, None)
    if overrides.get("tokenizer_model") and keywords.get("tokenizer_type") == "NullTokenizer":
        del keywords["tokenizer_type"]
    if "num_attention_heads" in overrides and keywords.get("num_query_groups") == keywords.get("num_attention_heads"):
        keywords["num_query_groups"] = overrides["num_attention_heads"]
    Recipe(keywords, job.launch).override(overrides)
    job.keywords = {name: value for name, value in keywords.items() if value is not None or name == "lr_decay_iters"}
    job.launch = {name: value for name, value in job.launch.items() if value not in (None, [], {})}


def _set(tree: dict[str, Any], name: str, text: str) -> None:
    is_yaml = text.startswith(("[", "{", "'", '"')) or not set(text) & set(" #:*&!|>%@`\n")
    value = yaml_files.read(text, name) if is_yaml else text
    node: Any = tree
    *parents, last = name.split(".")
    try:
        for part in parents:
            key = int(part) if isinstance(node, list) else part
            if isinstance(node, dict) and node.get(key) is None:
                node[key] = {}
            node = node[key]
        node[int(last) if isinstance(node, list) else last] = value
    except (ValueError, IndexError, TypeError):
        raise ConfigError(Problem(f"The file has no place for {name}.", "Check its spelling.")) from None
