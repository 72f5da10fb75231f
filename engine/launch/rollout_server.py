"""The name by which released Slurm scripts, which may still wait in a queue, start their rollout servers."""

import runpy

from pretrain_engine.launch.side_server import SideServer

_MODULE = "pretrain_engine.objectives.gspo.rollout_server"


def of_a_released_command(words: list[str]) -> SideServer:
    """For `launch.node --rollout_server WORDS`, as `launch --dry-run` has printed it."""
    return SideServer(
        module=_MODULE,
        words=words,
        devices=int(words[-1]),
        nodes=1,
        urls_keyword="rollout_urls",
        urls_variable="PRETRAIN_ENGINE_ROLLOUT_URLS",
        key_variable="SGLANG_API_KEY",
    )


if __name__ == "__main__":
    runpy.run_module(_MODULE, run_name="__main__")
