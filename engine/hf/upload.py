"""Uploads an export to the Hugging Face hub."""

import re
import shlex
from pathlib import Path

from huggingface_hub import HfApi

from pretrain_engine.config.errors import ConfigError, Problem
from pretrain_engine.hf.export import REPLACED_FILES


def upload(folder: Path, files: list[str], repository: str) -> str:
    """Returns its address. A new repository is private, and the folder's other files stay here."""
    try:
        api = HfApi()
        made = api.create_repo(repository, private=True, exist_ok=True)
        # transformers would read an earlier upload's shards or added tokens with the new files, or in their place.
        api.upload_folder(
            repo_id=made.repo_id, folder_path=folder, allow_patterns=files, delete_patterns=list(REPLACED_FILES)
        )
    except Exception as error:  # of many kinds, from several libraries
        reason = str(error).strip().partition("\n")[0]
        shards = re.compile(r"-\d{5}-of-")
        patterns = sorted({shards.sub("-*-of-", name) for name in files})
        command = ["hf", "upload", repository, str(folder), ".", "--private"]
        command += [f"--include={pattern}" for pattern in patterns]
        command += [f"--delete={pattern}" for pattern in REPLACED_FILES]
        raise ConfigError(
            Problem(
                f"{folder} is complete, but its upload to {repository} failed ({reason}).",
                "Log in with `hf auth login`, check the name and the network, and send it with "
                f"`{shlex.join(command)}`.",
            )
        ) from error
    return str(made)
