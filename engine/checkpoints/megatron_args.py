"""What a checkpoint of Megatron-LM's says of its model and its tokenizer, as keywords."""

import io
import warnings
from pathlib import Path
from typing import Any

import torch
from torch.distributed import checkpoint as dcp

from pretrain_engine.checkpoints.tensors import reading, stored_entries
from pretrain_engine.config.errors import ConfigError
from pretrain_engine.config.flags import megatron_flags
from pretrain_engine.config.inheriting import BALANCING
from pretrain_engine.config.keywords import KEYWORDS, megatron_arg
from pretrain_engine.config.value_types import plain
from pretrain_engine.models.keywords import of_the_model


def keywords_of(folder: Path) -> dict[str, Any]:
    """Nothing where its arguments are missing, or pickled with more than plain data."""
    stored = arguments_in(common_state(folder))
    flags = megatron_flags()
    # Earlier versions kept some under the name that is now only their option's.
    args = {flags[name].arg: value for name, value in stored.items() if name in flags and not flags[name].negated}
    args |= stored
    if not args.get("num_layers"):
        return {}
    keywords = {name: plain(value) for name, value in args.items() if name in flags and value != flags[name].default}
    for name, declared in KEYWORDS.items():
        arg = megatron_arg(name)
        if arg in args:
            keywords[name] = not args[arg] if declared.metadata["negated"] else args[arg]
    if not args.get("group_query_attention"):
        keywords["num_query_groups"] = args["num_attention_heads"]
    is_gelu = not any(args.get(name) for name in ("swiglu", "squared_relu", "quick_geglu"))
    keywords["openai_gelu"] = is_gelu and bool(args.get("bias_gelu_fusion"))  # the fused GELU is the tanh form
    if args.get("tokenizer_type") != "NullTokenizer":  # the others know their size
        keywords.pop("vocab_size", None)
    further = {name: args[name] for name in ("seq_length", *BALANCING) if name in args}
    return of_the_model(keywords) | further | _tokenizer(args, folder / "tokenizer")


def _tokenizer(args: dict[str, Any], copies: Path) -> dict[str, Any]:
    """Megatron copies the tokenizer's files into a checkpoint, and keeps the paths that they had."""
    found = {name: args[name] for name in ("tokenizer_type",) if args.get(name)}
    for name in ("tokenizer_model", "vocab_file", "merge_file"):
        if args.get(name):
            if (copies / "tokenizer_config.json").is_file():
                copy = copies
            else:
                copy = copies / Path(args[name]).name
            found[name] = str(copy if copy.exists() else args[name])
    return found


def arguments_in(common: dict[str, Any]) -> dict[str, Any]:
    return dict(getattr(common.get("args"), "__dict__", {}))


def common_state(folder: Path) -> dict[str, Any]:
    """What Megatron keeps beside the tensors. Nothing where that is pickled with more than plain data."""
    try:
        with reading(folder), warnings.catch_warnings(action="ignore"):
            if (folder / "common.pt").exists():
                common = torch.load(folder / "common.pt", "cpu", weights_only=True)
            else:
                request = {key: io.BytesIO() for key in stored_entries(folder) if key.startswith("common_state")}
                planner = dcp.DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
                dcp.load(request, storage_reader=dcp.FileSystemReader(folder), planner=planner, no_dist=True)
                common = next(iter(planner.state_dict.values()), [{}])[0]
    except (ConfigError, RuntimeError):
        return {}
    return dict(common)
