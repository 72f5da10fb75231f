"""The variables that make a GPU faster follow the layout, last for one run, and yield to the user's."""

import json
import os
from unittest.mock import patch

import pytest
import torch

from pretrain_engine import Callback
from pretrain_engine.runtime import environment
from tests.runs import NO_TOKENIZER, python, run

CONNECTIONS, ALLOCATOR, PRIORITY = "CUDA_DEVICE_MAX_CONNECTIONS", "PYTORCH_CUDA_ALLOC_CONF", "TORCH_NCCL_HIGH_PRIORITY"
NAMES = (CONNECTIONS, ALLOCATOR, PRIORITY, "PYTORCH_ALLOC_CONF", "NCCL_GRAPH_REGISTER")


@pytest.fixture(autouse=True)
def as_after_the_import(monkeypatch):
    for name in NAMES:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv(CONNECTIONS, "1")
    monkeypatch.setattr(environment, "_set_at_import", {CONNECTIONS: "1"})
    monkeypatch.setattr(environment, "_cuda_has_started", lambda: False)


def current():
    return {name: os.environ[name] for name in NAMES if name in os.environ}


def during(**keywords):
    with environment.speed_variables(keywords):
        return current()


def test_a_run_has_them_and_leaves_the_environment_as_it_was():
    seen = []

    class Looks(Callback):
        def on_train_start(self, run):
            seen.append(current())

    run(".", NO_TOKENIZER, train_iters=1, save=None, callbacks=[Looks()])
    assert seen == [{CONNECTIONS: "32", ALLOCATOR: "expandable_segments:True", PRIORITY: "1"}]
    assert current() == {CONNECTIONS: "1"}


@pytest.mark.parametrize(
    ("layout", "connections"),
    [
        ({"pp": 2, "ep": 2}, "32"),
        ({"tp": 2}, "1"),
        ({"cp": 2}, "1"),
        ({"tp": 2, "ep": 2, "overlap_moe_expert_parallel_comm": True}, "32"),
    ],
)
def test_connections_follow_the_layout(layout, connections):
    assert during(**layout)[CONNECTIONS] == connections


def test_connections_stay_as_cuda_has_read_them(monkeypatch):
    monkeypatch.setattr(environment, "_cuda_has_started", lambda: True)
    assert during()[CONNECTIONS] == "1"


def test_an_allocator_that_has_read_the_environment_is_told_directly(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    with patch.object(torch._C, "_accelerator_setAllocatorSettings") as tell:
        during()
        monkeypatch.setenv(ALLOCATOR, "expandable_segments:False")
        during()
    tell.assert_called_once_with("expandable_segments:True")


def test_graphs_do_not_have_nccl_register_expandable_segments():
    assert during(cuda_graph_impl="local")["NCCL_GRAPH_REGISTER"] == "0"


def test_the_users_own_win_in_either_spelling(monkeypatch):
    own = {CONNECTIONS: "1", PRIORITY: "0", "PYTORCH_ALLOC_CONF": "max_split_size_mb:64"}
    monkeypatch.setattr(environment, "_set_at_import", {})
    for name, value in own.items():
        monkeypatch.setenv(name, value)
    assert during() == own


@pytest.mark.parametrize("given", [{}, {CONNECTIONS: "1"}])
def test_ranks_that_a_script_launches_do_not_take_our_default_for_the_users(given):
    script = "import json, pretrain_engine.runtime.environment as e; print(json.dumps(e.users_environment()))"
    inherited = {name: value for name, value in os.environ.items() if name != CONNECTIONS}
    passed_on = json.loads(python("-c", script, env=inherited | given).stdout)
    assert passed_on.get(CONNECTIONS) == given.get(CONNECTIONS)
