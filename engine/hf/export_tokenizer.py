"""Gives an export the run's tokenizer, in a form that `AutoTokenizer` reads as it was in training."""

import copy
import json
import shutil
from pathlib import Path
from typing import Any

from tokenizers import processors
from transformers import AutoTokenizer

from pretrain_engine.config.errors import ConfigError, Problem
from pretrain_engine.data.tokenizer import PROBE
from pretrain_engine.data.tokenizer_files import AUTO_MAP, rules_of

CLASS_FILE = "tokenization_as_trained.py"
_CONFIG = "tokenizer_config.json"
_PLAIN_CLASS = "PreTrainedTokenizerFast"  # which reads tokenizer.json as it is, in transformers 4 too
_CLASS_SOURCE = f'''"""Naming a class in `auto_map` keeps AutoTokenizer from replacing the rules in tokenizer.json.

This file is run only with trust_remote_code=True. The tokenizer is the same without.
"""

from transformers import {_PLAIN_CLASS}


class TokenizerAsTrained({_PLAIN_CLASS}):
    pass
'''


def write_tokenizer(saved: Path, tokenizer: Any, export: Path, *, without_start_token: bool) -> None:
    """`tokenizer` is the one in the checkpoint's folder `saved`. The export must have its config.json already."""
    for path in saved.rglob("*"):
        if path.is_file():
            target = export / path.relative_to(saved)
            target.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, target)
    config = json.loads((export / _CONFIG).read_bytes())
    if without_start_token and tokenizer.is_fast and tokenizer.encode(""):
        tokenizer = _adding_no_tokens(tokenizer)
        tokenizer.backend_tokenizer.save(str(export / "tokenizer.json"))
        config |= {"add_bos_token": False, "add_eos_token": False}  # or a class such as Llama's would add its own
    config.pop("auto_map", None)  # its code is not in the checkpoint
    if config.get("tokenizer_class") == "TokenizersBackend":  # the name that transformers 5 alone knows it by
        config["tokenizer_class"] = _PLAIN_CLASS
    _write_config(config, export)
    if _loads_as(tokenizer, export):
        return

    # Beside some configs, such as Qwen2's, `AutoTokenizer` takes that model's class unless there is an `auto_map`.
    _write_config(config | {"tokenizer_class": _PLAIN_CLASS, "auto_map": AUTO_MAP}, export)
    (export / CLASS_FILE).write_text(_CLASS_SOURCE, encoding="utf-8")
    if not _loads_as(tokenizer, export):
        raise ConfigError(
            Problem(
                "Nothing is exported: beside this class of model, AutoTokenizer would give other ids than the run's "
                "tokenizer.",
                "Please report this, with your version of transformers.",
            )
        )


def _adding_no_tokens(tokenizer: Any) -> Any:
    """A model that has never seen its tokenizer's start token would get a token that it knows nothing of."""
    plain = copy.deepcopy(tokenizer)
    plain.backend_tokenizer.post_processor = processors.TemplateProcessing(single="$A", pair="$A $B:1")
    return plain


def _write_config(config: dict[str, Any], export: Path) -> None:
    (export / _CONFIG).write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")


def _loads_as(trained: Any, export: Path) -> bool:
    try:
        loaded = AutoTokenizer.from_pretrained(export, trust_remote_code=False)
    except Exception:  # of any kind, from a class that is not made for these files
        return False
    if loaded.get_vocab() != trained.get_vocab() or loaded.encode(PROBE) != trained.encode(PROBE):
        return False
    if not (loaded.is_fast and trained.is_fast):  # its rules are code
        return type(loaded) is type(trained)
    return rules_of(loaded.backend_tokenizer) == rules_of(trained.backend_tokenizer)
