"""Writes a checkpoint of any layout as a Hugging Face folder, in one CPU process."""

import shutil
import tempfile
from pathlib import Path

from huggingface_hub import save_torch_state_dict
from transformers import GenerationConfig, LlamaConfig

from pretrain_engine.checkpoints.description import TOKENIZER_FOLDER, Description
from pretrain_engine.checkpoints.tensors import read_weights
from pretrain_engine.config.errors import ConfigError
from pretrain_engine.data.tokenizer import load_tokenizer
from pretrain_engine.hf import llama
from pretrain_engine.runtime.files import why_unwritable


def export(checkpoint: Path, output: Path, *, overwrite: bool = False) -> Description:
    """`checkpoint` is an `iter_*` folder. `overwrite` replaces an earlier export's files, and no others."""
    if reason := why_unwritable(output):
        raise ConfigError(f"--output {output} cannot be written: {reason}. Choose another folder.")
    if output.exists() and any(output.iterdir()) and not overwrite:
        raise ConfigError(f"{output} is not empty. Choose another --output, or pass --overwrite.")
    saved = Description.read(checkpoint)
    fields = llama.config_fields(saved.model)
    weights = llama.tensors(read_weights(checkpoint), saved.model)
    ids = {"bos_token_id": None, "eos_token_id": None}
    if saved.tokenizer:
        tokenizer = load_tokenizer(str(checkpoint / TOKENIZER_FOLDER))
        ids = {"bos_token_id": tokenizer.backend.bos_token_id, "eos_token_id": saved.tokenizer["eod"]}

    output.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=output, prefix=".incomplete") as aside:
        save_torch_state_dict(weights, aside)
        LlamaConfig(**fields, **ids, dtype=weights["model.norm.weight"].dtype).save_pretrained(aside)
        GenerationConfig(**ids).save_pretrained(aside)
        if saved.tokenizer:
            shutil.copytree(checkpoint / TOKENIZER_FOLDER, aside, dirs_exist_ok=True)
        # Without its config a folder is no model, so that goes first and comes last.
        for stale in (output / "config.json", *output.glob("model*.safetensors*")):
            stale.unlink(missing_ok=True)
        for path in sorted(Path(aside).iterdir(), key=lambda path: path.name == "config.json"):
            path.replace(output / path.name)
    return saved
