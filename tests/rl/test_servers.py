"""Rollouts on servers that speak SGLang's API."""

import json
import os
import socket
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import yaml
from transformers import AutoTokenizer

from pretrain_engine import Callback, GSPOEngine, TrainingError
from pretrain_engine.launch.handle import summary
from pretrain_engine.objectives.gspo import policy, rollout_server, sglang
from pretrain_engine.pretrain import launch_of
from tests.rl import small_sglang
from tests.rl.tasks import MOE, PROMPTS, arbitrary, gspo, keywords
from tests.runs import ROOT, metric, names


@pytest.fixture
def servers(monkeypatch):
    monkeypatch.setattr(sglang, "_FIRST_PAUSE", 0.01)
    monkeypatch.setenv("SGLANG_ADMIN_API_KEY", "admin")
    started = [small_sglang.Server(), small_sglang.Server()]
    for server in started:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
    yield started
    for server in started:
        server.shutdown()
        server.server_close()


def in_small_files(*arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SGLANG_ADMIN_API_KEY", "admin")
        patch.setattr(policy, "SHARD_BYTES", 30_000)
        gspo(*arguments)


def test_each_rollout_comes_from_the_present_weights(worlds, corpus, servers):
    """At this rate, the weights of one step earlier would give a gap of about 1."""
    given = keywords(corpus, **MOE, ep=2, lr=0.03, rollout_temperature=0.7, rollout_urls=[each.url for each in servers])
    worlds(2).run(in_small_files, ".", given)
    assert max(metric(".", "logprob_gap", "rollout")) < 1e-5
    assert metric(".", "weights_version", "rollout") == [0, 2]
    assert [(each.loads, each.requests > 0) for each in servers] == [(2, True)] * 2
    assert sum(each.requests for each in servers) == 16
    assert not Path("save/rollout_weights").exists()


def test_a_prompt_and_a_response_that_would_fill_the_context_are_served(corpus, servers):
    prompt = "the cat sees a dog"
    length = len(AutoTokenizer.from_pretrained(corpus / "tokenizer").encode(prompt))
    given = keywords(corpus, rollout_urls=servers[0].url, num_rollout=1, seq_length=32, max_position_embeddings=32)
    GSPOEngine(
        [{"prompt": prompt}], arbitrary, **given | {"rollout_max_response_len": 32 - length, "save": "save"}
    ).run()
    assert names() == [2] and servers[0].requests == 8


def test_a_users_file_beside_the_servers_weights_outlasts_the_run(corpus, servers):
    class Notes(Callback):
        def on_step_end(self, run, record):
            Path("save/rollout_weights/notes").write_text("mine")

    gspo(".", keywords(corpus, rollout_urls=servers[0].url, num_rollout=1, callbacks=[Notes()]))
    assert [path.name for path in Path("save/rollout_weights").iterdir()] == ["notes"]


def test_a_clusters_time_out_is_named_as_unused_in_a_run_without_servers(corpus):
    gspo(".", keywords(corpus, num_rollout=1, rollout_timeout_minutes=1))
    assert "rollout_timeout_minutes=1.0, which needs rollout servers" in Path("logs/train.log").read_text()


def test_passing_faults_are_retried(corpus, servers):
    server = servers[0]
    given = keywords(corpus, rollout_urls=server.url, rollout_micro_batch_size=1, rollout_timeout_minutes=2 / 60)
    server.mishaps = [503, "abort", "restart", None, "slow"]
    gspo(".", given, num_rollout=1)
    assert server.loads == 2 and not server.mishaps
    assert metric(".", "logprob_gap", "rollout")[0] < 1e-5


@pytest.mark.parametrize(
    ("mishaps", "words", "left"), [([503] * 5, "503.*in 4 attempts", 1), ([400] * 2, "as planned", 1)]
)
def test_a_lasting_fault_ends_the_run_with_a_checkpoint(corpus, servers, mishaps, words, left):
    servers[0].mishaps = [None] * 8 + mishaps
    with pytest.raises(TrainingError, match=f"{servers[0].url} failed.*{words}"):
        gspo(".", keywords(corpus, rollout_urls=servers[0].url, rollout_micro_batch_size=1))
    assert names() == [2] and len(servers[0].mishaps) == left


def test_a_server_that_is_absent_or_wants_a_key_is_named(corpus, servers):
    servers[0].key = "secret"
    with pytest.raises(TrainingError, match="set SGLANG_API_KEY"):
        gspo(".", keywords(corpus, rollout_urls=servers[0].url))
    servers[1].admin_key = None
    with pytest.raises(TrainingError, match="set SGLANG_ADMIN_API_KEY"):
        gspo(".", keywords(corpus, rollout_urls=servers[1].url))
    with socket.socket() as deaf, pytest.raises(TrainingError, match="Start it, check rollout_urls"):
        deaf.bind(("127.0.0.1", 0))
        gspo(
            ".",
            keywords(corpus, rollout_urls=f"http://127.0.0.1:{deaf.getsockname()[1]}", rollout_timeout_minutes=0.001),
        )


@pytest.mark.slow
def test_a_launch_starts_its_server_and_ends_it(corpus):
    engine = GSPOEngine(PROMPTS, arbitrary, **keywords(corpus, save="save at 12:00"))
    command = ["sh", "-c", 'echo $$ > server.pid; exec "$@"', "sh", sys.executable, small_sglang.__file__]
    run = engine.launch(
        rollout_devices=1,
        rollout_command=command,
        restarts=0,
        env={"PYTHONPATH": f"{ROOT}:{os.environ.get('PYTHONPATH', '')}"},
    )
    try:
        assert run.wait(240) == "finished", run.cause
    finally:
        run.stop(force=True)
    rollouts = run.metrics("rollout")
    assert len(rollouts) == 2 and max(each["logprob_gap"] for each in rollouts) < 1e-5
    assert summary(run)["reward"] == rollouts[-1]["reward"]
    assert not Path("/proc", Path("server.pid").read_text().strip()).exists()


def start_as_a_launch_does(*words):
    Path("save/rollout_weights").mkdir(parents=True)
    Path("save/rollout_weights/config.json").touch()
    command = [sys.executable, "-m", rollout_server.__name__, "save", "127.0.0.1", "0", *words]
    variables = os.environ | {"SGLANG_API_KEY": "0123secret"}
    ended = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=60)
    return ended.stdout + ended.stderr


WITNESS = """
import json, os, pathlib, sys
config = pathlib.Path(sys.argv[sys.argv.index("--config") + 1])
seen = {"words": sys.argv, "config": config.read_text(), "mode": config.parent.stat().st_mode & 0o777}
seen["variables"] = {name: value for name, value in os.environ.items() if name.startswith(("SGLANG", "NCCL", "GLOO"))}
pathlib.Path("seen.json").write_text(json.dumps(seen))
"""


def test_the_servers_key_is_on_no_command_line_and_a_users_config_still_counts():
    Path("mine.yaml").write_text("mem-fraction-static: 0.7\n")
    start_as_a_launch_does(sys.executable, "-c", WITNESS, "--config", "mine.yaml")
    seen = json.loads(Path("seen.json").read_text())
    assert "0123secret" not in " ".join(seen["words"]) and seen["words"].count("--config") == 1
    assert yaml.safe_load(seen["config"]) == {"mem-fraction-static": 0.7, "api-key": "0123secret"}
    assert seen["mode"] == 0o700 and not Path(seen["words"][-1]).exists()
    variables = seen["variables"]
    assert variables["SGLANG_ADMIN_API_KEY"] == "0123secret"
    assert variables["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"].startswith("file://")
    assert (variables["GLOO_SOCKET_IFNAME"], variables["NCCL_SOCKET_IFNAME"]) == ("lo", "=lo")


def test_a_key_that_the_server_prints_reaches_no_log():
    printed = start_as_a_launch_does("sh", "-c", 'echo "admin $SGLANG_ADMIN_API_KEY"; echo "api $SGLANG_API_KEY" >&2')
    assert "admin ***\napi ***\n" in printed and "0123secret" not in printed


def test_a_server_that_cannot_start_tells_the_trainer():
    start_as_a_launch_does("false")
    settings = sglang.RolloutSettings(num_rollout=1, rollout_batch_size=1, rollout_max_response_len=1)
    with socket.socket() as deaf, pytest.raises(TrainingError, match="ended with status 1"):
        deaf.bind(("127.0.0.1", 0))
        sglang.Server(
            f"http://127.0.0.1:{deaf.getsockname()[1]}", settings, Path("save/rollout_weights")
        ).wait_until_up(print, threading.Event())


def test_slurms_script_gives_the_last_nodes_to_the_servers(corpus):
    Path("bin").mkdir()
    programs = {
        "scontrol": "printf 'n1\\nn2\\nn3\\nn4\\n'",
        "srun": 'echo "$PRETRAIN_ENGINE_ROLLOUT_URLS ${#SGLANG_API_KEY} $*" >> steps; sleep 0.3',
    }
    for name, text in programs.items():
        Path("bin", name).write_text(f"#!/bin/sh\n{text}\n")
        Path("bin", name).chmod(0o755)
    engine = GSPOEngine("rows.jsonl", arbitrary, **keywords(corpus, save="save"))
    options = {
        "nodes": 2,
        "devices": 1,
        "rollout_nodes": 2,
        "rollout_devices": 4,
        "rollout_command": ["serve", "$(touch x)"],
    }
    script = launch_of(engine, slurm=True, **options).rehearse()
    variables = {
        "PATH": f"{Path('bin').absolute()}:{os.environ['PATH']}",
        "SLURM_JOB_ID": "7",
        "SLURM_CPUS_ON_NODE": "2",
    }
    subprocess.run(["bash", "-c", script], env=variables, check=True, timeout=60)

    trainers, servers = sorted(Path("steps").read_text().splitlines(), key=lambda line: "rollout_server" in line)
    assert "#SBATCH --nodes=4\n" in script and "#SBATCH --gpus-per-node=4\n" in script
    assert trainers.startswith("http://n3:30007,http://n4:30007 32 --export=ALL --nodes=2 --ntasks=2 --exclude=n3,n4 ")
    assert "--nodelist=n3,n4" in servers and servers.endswith("0.0.0.0 30007 serve $(touch x) --tp-size 4")
    assert "rollout_urls: ${PRETRAIN_ENGINE_ROLLOUT_URLS}" in Path("save/launch/recipe-7.yaml").read_text()


def test_slurms_script_refers_to_a_token_in_the_servers_command(corpus, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_0123secret")
    engine = GSPOEngine("rows.jsonl", arbitrary, **keywords(corpus, save="save"))
    script = launch_of(engine, slurm=True, rollout_devices=1, rollout_command="env T=hf_0123secret sglang").rehearse()
    assert 'env T="${HF_TOKEN}" sglang --tp-size 1' in script and "0123secret" not in script
