"""Tells a Hugging Face model, and the formats that are refused, by their names. Imports no torch."""

import re
from pathlib import Path

from pretrain_engine.config.errors import ConfigError, Problem

_TO_HUGGING_FACE = {
    ".mdl": "a Cerebras checkpoint. Convert it to Hugging Face's format with the Model Zoo's checkpoint converter",
    ".nemo": "a NeMo archive. Export it to Hugging Face's format with NeMo",
    ".gguf": "a GGUF file. Use the Hugging Face model that it was made from",
    ".pth": "a bare PyTorch file. Use the model in Hugging Face's format",
}


def is_hugging_face(name: str) -> bool:
    """A folder with a config, or what may be a hub id: a name that is no path here and starts with none."""
    path = Path(name).expanduser()
    if path.exists():
        return (path / "config.json").is_file()
    is_an_id = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name) and path.suffix.lower() not in _TO_HUGGING_FACE
    return bool(is_an_id) and not Path(path.parts[0]).exists()


def refusal(name: str, label: str, *, takes_published: bool = True) -> ConfigError:
    """Why there is no model at `name`, which the message calls `label`."""
    path = Path(name).expanduser()
    for file in [path] if path.is_file() else sorted(path.glob("*")):
        advice = _TO_HUGGING_FACE.get(file.suffix.lower())
        if advice:
            return ConfigError(Problem(f"{file} is {advice}, and give that folder, with its config.json and weights."))
    if path.is_file():
        problem = "is one file"
    else:
        problem = "holds no checkpoint" if path.exists() else "does not exist"
    published = "a Hugging Face folder, a hub id, " if takes_published else ""
    return ConfigError(
        Problem(f"{label} {problem}.", f"Give {published}a run's `save` folder, or one of the iter_* folders in it.")
    )
