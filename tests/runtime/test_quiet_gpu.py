"""A run does none of the things that torch warns of on a GPU, and Transformer Engine takes torch's cuDNN."""

import os
import sys
from contextlib import ExitStack, nullcontext
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from megatron.core import full_cuda_graph

from pretrain_engine.config.resolve import resolve
from pretrain_engine.kernels import tuning
from pretrain_engine.runtime.device import Device
from pretrain_engine.runtime.megatron_compat import exchanges
from tests.runs import NO_TOKENIZER, metric, python, run
from tests.te import stand_in
from tests.te.cases import BF16, TE

WHICH_CUDNN = """
import pretrain_engine, os, sys, types
sys.modules["transformer_engine"] = package = types.ModuleType("transformer_engine")
package.__path__ = [sys.argv[1]]
from transformer_engine import common
print(os.path.realpath(common._load_cuda_library("cudnn")[1]._name))
"""


@pytest.mark.slow
@pytest.mark.skipif(not torch.backends.cudnn.is_available(), reason="this torch has no cuDNN")
def test_te_loads_torchs_cudnn_where_the_system_has_another():
    Path("libcudnn.so.9").write_text("another one")
    variables = {"CUDA_HOME": os.getcwd(), "CUDNN_PATH": os.getcwd(), "NVTE_PROJECT_BUILDING": "1"}
    done = python("-c", WHICH_CUDNN, stand_in.PACKAGES / "transformer_engine", env=os.environ | variables)
    assert done.returncode == 0, done.stderr
    assert done.stdout.strip() in Path("/proc/self/maps").read_text().split()


def test_a_gpu_leaves_the_choice_of_its_gemms_to_cublas():
    wide = {"hidden_size": 2048, "ffn_hidden_size": 8192, "transformer_impl": "local", "mock_data": True}
    settings = resolve(NO_TOKENIZER | wide)
    with patch.object(torch.backends.cuda, "preferred_blas_library", side_effect=AssertionError):
        for saved in (None, {"library": "cublaslt"}):
            with tuning.applied(chosen := tuning.choose(settings, Device("H100", (9, 0)), 128, saved)):
                assert chosen == {}


def test_a_barrier_over_nccl_names_its_gpu(monkeypatch):
    calls = []
    monkeypatch.setattr(dist, "barrier", lambda *arguments: calls.append(arguments))
    monkeypatch.setattr(dist, "get_backend", lambda group: group or "nccl")
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    with exchanges.barriers_on_this_device():
        dist.barrier()
        dist.barrier(group="gloo")
        dist.barrier(device_ids=[1])
    assert calls == [(None, False, [3]), ("gloo", False, None), (None, False, [1])]


def sends_of_a_run(folder, keywords):
    """Of each send of a tensor between stages: whether it was in a batch, and the size of its group."""
    seen = set()
    send = dist.ProcessGroup.send

    def noting(group, tensors, *arguments):
        if tensors[0].is_floating_point():
            seen.add((sys._getframe(2).f_code.co_name == "batch_isend_irecv", group.size()))
        return send(group, tensors, *arguments)

    with patch.object(dist.ProcessGroup, "send", noting):
        run(folder, keywords)
    return seen


@pytest.mark.slow
@pytest.mark.parametrize("stages", [2, 3, 4])
def test_an_interleaved_pipeline_sends_in_batches_between_pairs(worlds, stages):
    keywords = NO_TOKENIZER | {
        "num_layers": 2 * stages,
        "global_batch_size": 4 * stages,
        "train_iters": 2,
        "save": None,
    }
    layout = {"pp": stages, "virtual_pipeline_model_parallel_size": 2}
    assert worlds(stages).run(sends_of_a_run, "stages", keywords | layout) == [{(True, 2)}] * stages
    run("one", keywords)
    assert metric("stages") == pytest.approx(metric("one"), rel=1e-5)


def streams_of_a_run(keywords):
    """How many streams Megatron and TE build, train, warm up and capture on."""
    from tests.te.stand_in import graphs

    seen = set()

    def graph(*arguments, capture=graphs.graph, **options):
        seen.add(options.get("stream", "torch's own"))
        return capture(*arguments, **options)

    noting = {"stream": lambda stream: seen.add(stream) or nullcontext(), "set_stream": seen.add, "graph": graph}
    with ExitStack() as stack:
        stack.enter_context(patch.object(full_cuda_graph, "_shared_capture_stream", None))
        stack.enter_context(patch.dict(graphs.CUDA, noting))
        stack.enter_context(patch.multiple(sys.modules["transformer_engine.pytorch.graph"].torch.cuda, **noting))
        run(".", keywords)
    return len(seen)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["local", "transformer_engine"])
def test_graphs_of_layers_stay_on_the_stream_of_ddp(te_worlds, kind):
    graphs = {"cuda_graph_impl": kind, "cuda_graph_warmup_steps": 1, "save": None, "train_iters": 3}
    assert te_worlds(1).run(streams_of_a_run, BF16 | TE | graphs) == [1]
