"""Writes a checkpoint of any layout as a Hugging Face folder, in one process and one shard at a time."""

import json
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file

from pretrain_engine.checkpoints.metadata import TOKENIZER_FOLDER, CheckpointMetadata
from pretrain_engine.checkpoints.tensors import Matrices
from pretrain_engine.config.errors import ConfigError, Problem
from pretrain_engine.data import tokenizer_files
from pretrain_engine.data.tokenizer import load_tokenizer
from pretrain_engine.hf.conversion import SHARD_BYTES, Conversion
from pretrain_engine.hf.export_tokenizer import CLASS_FILE, write_tokenizer
from pretrain_engine.hf.family import Family
from pretrain_engine.runtime import staging
from pretrain_engine.runtime.files import why_unwritable
from pretrain_engine.runtime.ownership import move_in

WEIGHT_FILES = (  # the patterns of what any export's weights are called
    "model.safetensors",
    "model.safetensors.index.json",
    f"model-{'[0-9]' * 5}-of-{'[0-9]' * 5}.safetensors",
)
REPLACED_FILES = (
    *WEIGHT_FILES,
    *tokenizer_files.ALL_FILES,
    CLASS_FILE,
)
# What transformers or a server would load with the export, or in its place.
_OF_ANY_MODEL = (
    *REPLACED_FILES,
    *("pytorch_model*.bin", "pytorch_model.bin.index.json", "consolidated*.safetensors"),
    *("adapter_config.json", "adapter_model.*", "hf_quant_config.json"),
)


def export(
    checkpoint: Path,
    output: Path,
    *,
    overwrite: bool = False,
    shard_bytes: int = SHARD_BYTES,
    before_writing: Callable[[], None] = lambda: None,
    check: Callable[[Path], None] = lambda _folder: None,
) -> Family:
    """`checkpoint` is an `iter_*` folder. `overwrite` replaces an earlier export, and sets another model aside.

    `before_writing` is called once the model is known to fit a class. `check` gets the finished files while they
    still lie aside.
    """
    reason = why_unwritable(output)
    if reason:
        raise ConfigError(Problem(f"--output {output} cannot be written: {reason}.", "Choose another folder."))
    if output.exists() and not overwrite and not all(map(staging.is_staging, output.iterdir())):
        raise ConfigError(Problem(f"{output} is not empty.", "Choose another --output, or pass --overwrite."))
    saved = CheckpointMetadata.read(checkpoint)
    matrices = Matrices(checkpoint)
    if saved.tokenizer:
        tokenizer = load_tokenizer(str(checkpoint / TOKENIZER_FOLDER)).backend
    else:
        tokenizer = None
    conversion = Conversion(saved, matrices.entries, tokenizer)
    before_writing()

    is_new = not output.exists()
    try:
        output.mkdir(parents=True, exist_ok=True)
        with staging.staging_folder(output) as aside:
            for file, content in conversion.json_files(shard_bytes).items():
                (aside / file).write_text(json.dumps(content, indent=2, sort_keys=True) + "\n", encoding="utf-8")
            if saved.tokenizer:
                has_seen_none = bool(saved.data.get("lacks_start_tokens"))
                write_tokenizer(checkpoint / TOKENIZER_FOLDER, tokenizer, aside, without_start_token=has_seen_none)
            for file, tensors in conversion.weight_files(matrices.read, shard_bytes):
                save_file(tensors, aside / file, {"format": "pt"})
                del tensors
            check(aside)
            for path in aside.glob("*.safetensors"):  # safetensors writes for its owner alone
                shutil.copymode(aside / "config.json", path)
            remark = move_in(aside, output, _OF_ANY_MODEL, last="config.json")
            if remark:
                print(remark, flush=True)
    except (OSError, SafetensorError) as error:
        raise ConfigError(
            Problem(f"{output} could not be written ({error}).", "Make room, or choose another folder.")
        ) from error
    finally:
        if is_new:
            with suppress(OSError):  # unless it is empty
                output.rmdir()
    return conversion.family
