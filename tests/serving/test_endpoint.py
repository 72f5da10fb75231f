"""Serving a base model. The example's test chats with a tuned one."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

import openai
import pytest
import urllib3
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.responses import Response
from starlette.routing import Route
from starlette.testclient import TestClient

from pretrain_engine import ConfigError, Endpoint
from pretrain_engine.hf.generate import generate
from pretrain_engine.launch.supervisor import free_port
from pretrain_engine.serving import servers
from tests.runs import python, run

FAILING_SERVER = """
import json, os, pathlib, sys
key = pathlib.Path(sys.argv[-1]).read_text() if "--config" in sys.argv else os.environ.get("VLLM_API_KEY")
pathlib.Path("seen.json").write_text(json.dumps([sys.argv, key]))
sys.exit(f"{sys.argv[1:]} {key}")
"""


@pytest.fixture(scope="module")
def base(on_text, tmp_path_factory):
    return run(tmp_path_factory.mktemp("base"), on_text, train_iters=10).checkpoint.parent


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv(servers.API_KEY, raising=False)


def exports():
    return list(Path("cache/pretrain-engine/served").iterdir())


@pytest.mark.slow
def test_the_command_serves_completions_behind_its_key_and_clears_up_when_it_is_killed(base):
    command = [sys.executable, "-m", "pretrain_engine", "serve", str(base), "--port", "0"]
    with Path("log").open("w") as log:
        served = subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | {servers.API_KEY: "secret"})
    try:
        deadline = time.monotonic() + 180
        while "It is a base model" not in (said := Path("log").read_text()):
            assert served.poll() is None and time.monotonic() < deadline, said
            time.sleep(0.2)
        url = re.search(r"Serving 'save' at (http://127.0.0.1:\d+/v1)", said)[1]
        client = openai.OpenAI(base_url=url, api_key="secret", max_retries=0)

        def completed(**options):
            return client.completions.create(model="save", prompt="the cat", max_tokens=5, **options).choices[0].text

        assert "the cat" + completed(temperature=0) == generate(
            str(base), "the cat", max_new_tokens=5, temperature=0, top_p=1, seed=0
        )
        assert len({completed(temperature=1.0, seed=seed) for seed in range(4)}) > 1
        unbounded = client.completions.create(model="save", prompt="the cat", temperature=0)
        assert unbounded.usage.total_tokens <= 16, "the model's context"
        parts = client.completions.create(model="save", prompt="the cat", max_tokens=3, stream=True)
        assert {answer.model for answer in (unbounded, *parts)} == {"save"}
        assert [model.id for model in client.models.list()] == ["save"]
        with pytest.raises(openai.BadRequestError, match=r"no chat template\. Use /v1/completions"):
            client.chat.completions.create(model="save", messages=[{"role": "user", "content": "a"}])
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="wrong").completions.create(model="save", prompt="a")
        reset = urllib3.request("POST", url.replace("v1", "reset"), headers={"Authorization": "Bearer secret"})
        assert reset.status == 404 and exports()
    finally:
        served.send_signal(signal.SIGKILL)
        served.wait()
    while exports():
        assert time.monotonic() < deadline
        time.sleep(0.1)
    with pytest.raises(openai.APIConnectionError):
        completed()


def test_a_chosen_port_is_none_that_the_system_hands_out():
    lowest = int(Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split()[0])
    assert all(free_port("127.0.0.1") < max(lowest, 20000) for _ in range(20))


def test_mistakes_show_before_anything_starts(base):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for options, words in [
            ({"host": "0.0.0.0"}, "anyone who reaches this machine"),
            ({"host": ""}, "host='' is not valid"),
            ({"port": taken.getsockname()[1]}, "already in use"),
            ({"port": 70000}, "up to 65535"),
            ({"api_key": "a\nb"}, "HTTP header"),
            ({"server": "vllm"}, "pip install vllm"),
            ({"server": "other"}, "Use vllm, sglang or transformers"),
            ({"checkpoint": "./nothing"}, "nothing"),
        ]:
            with pytest.raises(ConfigError, match=words):
                Endpoint.launch(**{"checkpoint": base} | options)
    assert not Path("cache").exists()


@pytest.mark.parametrize(("server", "module"), [("vllm", "entrypoints/cli/main.py"), ("sglang", "launch_server.py")])
def test_an_installed_server_is_started_and_its_failure_is_told(base, monkeypatch, server, module):
    (file := Path("installed", server, module)).parent.mkdir(parents=True)
    file.write_text(FAILING_SERVER)
    monkeypatch.syspath_prepend("installed")
    monkeypatch.setenv("PYTHONPATH", f"{Path('installed').absolute()}:{os.environ.get('PYTHONPATH', '')}")
    assert (servers.choose(None, has_gpu=True), servers.choose(None, has_gpu=False)) == (server, "transformers")

    with Endpoint.launch(base, server=server, api_key="secret", devices=2) as endpoint:
        with pytest.raises(ConfigError, match=r"Use `complete\(prompt\)`"):
            endpoint.chat("a")
        with pytest.raises(ConfigError, match=r"(?s)has ended.*host=127.0.0.1.*size=2.*\*\*\*.*status 1") as raised:
            endpoint.wait_until_ready(60)
    words, key = json.loads(Path("seen.json").read_text())
    assert "secret" in key and "secret" not in f"{words} {raised.value} {endpoint!r}"
    assert not exports()
    if server == "vllm":  # as vLLM loads it
        module, _, name = words[words.index("--middleware") + 1].rpartition(".")
        monkeypatch.setenv(servers.API_KEY, "secret")
        routes = [Route(path, lambda _request: Response()) for path in ("/health", "/invocations")]
        guarded = TestClient(Starlette(routes=routes, middleware=[Middleware(getattr(import_module(module), name))]))
        assert [guarded.get(route.path).status_code for route in routes] == [200, 401]
        assert guarded.get("/invocations", headers={"Authorization": "Bearer secret"}).status_code == 200


def test_sglang_gets_a_name_without_a_colon(base, monkeypatch):
    (file := Path("installed/sglang/launch_server.py")).parent.mkdir(parents=True)
    file.write_text("import sys; sys.exit(str(sys.argv))")
    monkeypatch.syspath_prepend("installed")
    monkeypatch.setenv("PYTHONPATH", f"{Path('installed').absolute()}:{os.environ.get('PYTHONPATH', '')}")
    with Endpoint.launch(shutil.copytree(base, "12:00"), server="sglang") as endpoint:
        assert endpoint.model == "12-00"
        with pytest.raises(ConfigError, match="--served-model-name=12-00"):
            endpoint.wait_until_ready(60)


@pytest.mark.slow
def test_a_named_endpoint_outlives_its_script_and_can_be_replaced_and_stopped(base, command):
    script = f"from pretrain_engine import Endpoint; Endpoint.launch({str(base)!r}, name='mine', api_key='secret')"
    assert python("-c", script).returncode == 0
    first = Endpoint.find("mine")
    try:
        answer = first.wait_until_ready(180).complete("the cat", max_tokens=2)
        with pytest.raises(ConfigError, match="replace=True"):
            Endpoint.launch(base, name="mine")
        with pytest.raises(ConfigError, match="nowhere"):
            Endpoint.launch("./nowhere", name="mine", replace=True)
        assert first.complete("the cat", max_tokens=2) == answer, "a failed launch leaves it running"
        second = Endpoint.launch(base, name="mine", replace=True, port=int(first.url.rpartition(":")[2]))
        assert Endpoint.find("mine").url == second.url == first.url
        first.stop()
        assert Endpoint.find("mine"), "it stops only its own server"
    finally:
        assert command("stop", "--endpoint", "mine")[0] == 0
    assert (Endpoint.find("mine"), exports()) == (None, [])
    assert command("stop", "--endpoint", "../mine")[0] == 2


def test_chat_gives_the_reasoning_of_an_answer_that_has_nothing_else():
    message = {"role": "assistant", "content": None, "reasoning_content": "hm"}
    endpoint = Endpoint("", "", "vllm", True, None, [7], 0, None, None)
    with patch.object(Endpoint, "_choice", return_value={"message": message}) as choice:
        assert (endpoint.chat("a"), endpoint.chat_message("a")) == ("hm", message)
    assert choice.call_args.args[1]["stop_token_ids"] == [7]
