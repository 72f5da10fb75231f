"""Settings of experts that only Transformer Engine's modules have."""

from dataclasses import replace
from unittest.mock import patch

import pytest

from pretrain_engine.runtime.arguments import megatron_args
from tests.runs import metric, run
from tests.te.cases import FP32, MOE, TE, sound


def test_an_overlapped_shared_experts_gate_is_gathered_before_it_is_read(te_worlds):
    """With a bucket of its own. Megatron reads it without a call of its module."""
    model = FP32 | MOE | {"moe_shared_expert_intermediate_size": 32, "moe_shared_expert_gate": True, "save": None}
    model |= {"moe_token_dispatcher_type": "alltoall", "lr": 1e-2}
    run("plain", {name: value for name, value in model.items() if name != "ddp_bucket_size"})
    te_worlds(2).run(sound, "overlapped", model | TE, moe_shared_expert_overlap=True, ddp_bucket_size=16)
    for key in ("loss", "grad_norm"):
        assert metric("overlapped", key) == pytest.approx(metric("plain", key), rel=1e-5)


def test_grouped_experts_with_biases_train_where_megatrons_fusions_compile(te_worlds):
    model = FP32 | MOE | {"disable_bias_linear": False, "save": None, "train_iters": 2}
    te_worlds(2).run(with_a_compiler, "biased", model | TE)
    run("plain", {name: value for name, value in model.items() if name != "ddp_bucket_size"})
    assert metric("biased") == pytest.approx(metric("plain"), rel=1e-5)


def with_a_compiler(folder, keywords):
    """The args are those of a GPU with a compiler, and the fusions themselves run as they are written."""

    def args_of(settings, device, overrides):
        return megatron_args(settings, replace(device, compiles=True), overrides)

    with patch("pretrain_engine.runtime.session.megatron_args", args_of):
        sound(folder, keywords)
