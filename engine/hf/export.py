"""Writes a checkpoint of any layout as a Hugging Face folder, in one process and one shard at a time."""

import json
import math
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from safetensors.torch import save_file

from pretrain_engine.checkpoints import saved_model
from pretrain_engine.checkpoints.description import TOKENIZER_FOLDER, Description
from pretrain_engine.checkpoints.tensors import Matrices
from pretrain_engine.config.errors import ConfigError
from pretrain_engine.config.model_keywords import Model, complete
from pretrain_engine.hf import export_configs
from pretrain_engine.hf.arrangement import Placement, leading_axes, place
from pretrain_engine.hf.families import family_for
from pretrain_engine.hf.family import Family
from pretrain_engine.runtime.files import sync, why_unwritable

SHARD_BYTES = 5 * 10**9
_HEAD, _EMBEDDING = "output_layer.weight", "embedding.word_embeddings.weight"
WEIGHT_FILES = (  # the patterns of what any export's weights are called
    "model.safetensors",
    "model.safetensors.index.json",
    f"model-{'[0-9]' * 5}-of-{'[0-9]' * 5}.safetensors",
)


@dataclass(frozen=True)
class _Tensor:
    """One of the export's, and the matrix of ours that it is cut from."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    key: str
    index: tuple[int, ...]
    placement: Placement
    is_normalized: bool

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def export(
    checkpoint: Path,
    output: Path,
    *,
    overwrite: bool = False,
    shard_bytes: int = SHARD_BYTES,
    check: Callable[[Path], None] = lambda _folder: None,
) -> Family:
    """`checkpoint` is an `iter_*` folder. `overwrite` replaces an earlier export's files, and no others.

    `check` gets the finished files while they still lie aside.
    """
    if reason := why_unwritable(output):
        raise ConfigError(f"--output {output} cannot be written: {reason}. Choose another folder.")
    if output.exists() and any(not path.name.startswith(".incomplete") for path in output.iterdir()) and not overwrite:
        raise ConfigError(f"{output} is not empty. Choose another --output, or pass --overwrite.")
    saved = Description.read(checkpoint)
    if foreign := saved_model.beyond_keywords(saved):
        raise ConfigError(
            f"This model has {', '.join(foreign)}, which `export` cannot map to a class of transformers. "
            "The checkpoint stays usable for training."
        )
    model = saved_model.as_built(saved)
    if saved.keywords.get("moe_router_load_balancing_type") == "sinkhorn":
        raise ConfigError("transformers has no sinkhorn router. The checkpoint stays usable for training and `eval`.")
    normalizes = bool(model.pop("normalize_output_layer", False))
    if normalizes:  # the export holds the normalised rows, which are no longer the embedding's
        model["untie_embeddings_and_output_weights"] = True
    family = family_for(model, saved.model.get(saved_model.PROVENANCE, {}).get("model_type"))
    matrices = Matrices(checkpoint)
    tensors = list(_plan(matrices, family, complete(model), normalizes))
    configs = export_configs.contents(checkpoint, saved, family, model, max(tensors, key=lambda t: t.bytes).dtype)

    is_new = not output.exists()
    try:
        output.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=output, prefix=".incomplete") as name:
            aside = Path(name)
            if saved.tokenizer:
                shutil.copytree(checkpoint / TOKENIZER_FOLDER, aside, copy_function=shutil.copyfile, dirs_exist_ok=True)
                aside.chmod(0o700)  # the checkpoint's folder may be read-only
            for file, content in (configs | _write_weights(tensors, matrices, aside, shard_bytes)).items():
                (aside / file).write_text(json.dumps(content, indent=2, sort_keys=True) + "\n", encoding="utf-8")
            check(aside)
            _publish(aside, output)
    except (OSError, SafetensorError) as error:
        raise ConfigError(f"{output} could not be written ({error}). Make room, or choose another folder.") from error
    finally:
        if is_new:
            with suppress(OSError):  # unless it is empty
                output.rmdir()
    return family


def _plan(matrices: Matrices, family: Family, model: Model, normalizes: bool) -> Iterator[_Tensor]:
    sources = {key: key for key in matrices.entries}
    if normalizes:
        sources.setdefault(_HEAD, _EMBEDDING)
    for role, key in sorted(sources.items()):
        size, lead = tuple(matrices.entries[key].size), leading_axes(key)
        for index in product(*map(range, size[:lead])):
            if not (placement := place(family.tensors, model, role, index, size[lead:])):
                raise ConfigError(f"This model has the tensor {key}, for which {family.class_name} has no place.")
            for name, shape in placement.shapes(size[lead:]).items():
                dtype = matrices.entries[key].properties.dtype
                yield _Tensor(name, shape, dtype, key, index, placement, normalizes and role == _HEAD)


def _write_weights(tensors: list[_Tensor], matrices: Matrices, folder: Path, limit: int) -> dict[str, Any]:
    """Returns the index's content by its file name, if there are several shards."""
    shards: list[list[_Tensor]] = [[]]
    room = limit
    for tensor in tensors:
        if shards[-1] and tensor.bytes > room:
            shards, room = [*shards, []], limit
        shards[-1].append(tensor)
        room -= tensor.bytes
    names = [f"model-{number + 1:05d}-of-{len(shards):05d}.safetensors" for number in range(len(shards))]
    read = lru_cache(maxsize=1)(matrices.read)  # neighbours are cut from the same matrix
    for name, shard in zip(names if len(shards) > 1 else ["model.safetensors"], shards, strict=True):
        content = {tensor.name: _cut(tensor, read(tensor.key, tensor.index)) for tensor in shard}
        save_file(content, folder / name, {"format": "pt"})
        del content
    files = {tensor.name: name for name, shard in zip(names, shards, strict=True) for tensor in shard}
    index = {"metadata": {"total_size": sum(tensor.bytes for tensor in tensors)}, "weight_map": files}
    return {"model.safetensors.index.json": index} if len(shards) > 1 else {}


def _cut(tensor: _Tensor, matrix: torch.Tensor) -> torch.Tensor:
    runs = [matrix[run.ours : run.ours + run.count] for run in tensor.placement.rows if run.name == tensor.name]
    rows = torch.cat(runs)
    if tensor.is_normalized:
        for block in rows.split(4096):
            block.copy_(F.normalize(block.float()))
    return rows.T.contiguous() if tensor.placement.transposed else rows


def _publish(aside: Path, output: Path) -> None:
    """Without its config a folder is no model, so that goes first and comes last."""
    files = sorted(aside.iterdir(), key=lambda path: path.name == "config.json")
    for path in files:
        if path.is_file():  # safetensors writes for its owner alone
            shutil.copymode(aside / "config.json", path)
        sync(path)
    for stale in (path for pattern in ("config.json", *WEIGHT_FILES) for path in list(output.glob(pattern))):
        stale.unlink()
    for path in files:
        if path.is_dir():
            shutil.copytree(path, output / path.name, dirs_exist_ok=True)
        else:
            path.replace(output / path.name)
