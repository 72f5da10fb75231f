"""An SGLang server for a launch. It starts from the first weights that the trainer writes.

`python -m pretrain_engine.launch.rollout_server SAVE HOST PORT COMMAND...`
"""

import os
import secrets
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pretrain_engine.config.launch_options import LaunchOptions
from pretrain_engine.launch.supervisor import free_port, supervise
from pretrain_engine.runtime.ownership import set_aside

URLS, API_KEY = "PRETRAIN_ENGINE_ROLLOUT_URLS", "SGLANG_API_KEY"  # variables
ADMIN_KEY = "SGLANG_ADMIN_API_KEY"  # SGLang reloads weights only for a client that has this one
FAILURE = "server_failure.txt"  # in the weights' folder, so that the trainer need not wait for its time-out
MARK = ".pretrain-engine"  # in the weights' folder, once the trainer has made it its own

_USUAL = ("python3", "-m", "sglang.launch_server")


def weights_folder(save: Path) -> Path:
    return save / "rollout_weights"


def claim(folder: Path) -> Path | None:
    """Makes the weights' folder ours. Returns the new name of one that was there, and that we cannot vouch for."""
    is_foreign = folder.exists() and not (folder / MARK).exists()
    if is_foreign and folder.is_dir():
        is_foreign = any(path.name != FAILURE for path in folder.iterdir())
    moved = set_aside(folder) if is_foreign else None
    folder.mkdir(exist_ok=True)
    (folder / MARK).touch()
    return moved


def command(options: LaunchOptions) -> list[str]:
    return [*(options.rollout_command or _USUAL), "--tp-size", str(options.rollout_devices)]


@contextmanager
def beside(trainers: int, save: Path, words: list[str]) -> Iterator[dict[str, str]]:
    """A server on this machine's GPUs after the trainers'. Yields the variables by which they find it."""
    port, wanted = free_port("127.0.0.1"), range(trainers, trainers + int(words[-1]))
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    devices = list(map(str, wanted)) if visible is None else visible.split(",")[wanted.start : wanted.stop]
    variables = {URLS: f"http://127.0.0.1:{port}", API_KEY: os.environ.get(API_KEY) or secrets.token_hex(16)}
    supervisor = subprocess.Popen(
        [sys.executable, "-m", "pretrain_engine.launch.rollout_server", str(save), "127.0.0.1", str(port), *words],
        env=os.environ | variables | {"CUDA_VISIBLE_DEVICES": ",".join(devices)},
        process_group=0,
    )
    try:
        yield variables
    finally:
        supervisor.terminate()
        supervisor.wait()


def main(save: str, host: str, port: str, *words: str) -> None:
    folder = weights_folder(Path(save))
    (folder / FAILURE).unlink(missing_ok=True)
    whole = [sys.executable, *words[1:]] if words[: len(_USUAL)] == _USUAL else list(words)
    whole += ["--model-path", str(folder), "--host", host, "--port", port, "--api-key", os.environ[API_KEY]]
    if ":" in str(folder):  # SGLang names a model by its path, and allows no colon in a name
        whole += ["--served-model-name", "policy"]
    if ending := supervise(
        whole,
        os.getppid(),
        {ADMIN_KEY: os.environ.get(ADMIN_KEY) or os.environ[API_KEY]},
        (folder / "config.json").exists,
    ):
        folder.mkdir(exist_ok=True)
        (folder / FAILURE).write_text(ending, encoding="utf-8")
        sys.exit(f"The rollout server failed: {ending}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
