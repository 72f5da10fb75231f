"""What a compiled layer recomputes, it does not keep."""

import pytest
import torch

from pretrain_engine import Callback
from tests.models.kinds import DELTA_NET, MOE
from tests.models.test_compiled import BASE, traced
from tests.models.test_spec import kept_by_each_layer
from tests.runs import metric, run

slow = pytest.mark.slow
SHAPE = {
    "num_layers": 2,
    "hidden_size": 32,
    "seq_length": 64,
    "max_position_embeddings": 64,
    "micro_batch_size": 2,
    "train_iters": 2,
}


class Measure(Callback):
    def on_train_start(self, run):
        tokens = torch.zeros(SHAPE["micro_batch_size"], SHAPE["seq_length"], dtype=torch.long)
        self.kept = kept_by_each_layer(run.models[0], tokens, tokens)[0]


def kept(folder, keywords):
    measure = Measure()
    with traced() as (_, called):
        run(folder, BASE | SHAPE | keywords, compile_kernels=True, callbacks=[measure])
    assert called == {1, 2}
    return measure.kept


def recomputing(name):
    return {"recompute_granularity": "selective", "recompute_modules": [name]}


@slow
@pytest.mark.parametrize(
    ("keywords", "inner_size"),
    [
        (recomputing("mlp"), "ffn_hidden_size"),
        (recomputing("mlp") | {"bf16": True, "te_fp8": True}, "ffn_hidden_size"),
        (recomputing("moe") | MOE, "moe_ffn_hidden_size"),
    ],
)
def test_a_recomputed_block_keeps_nothing_of_its_inner_size(keywords, inner_size):
    growth = kept("wide", keywords | {inner_size: 256}) - kept("narrow", keywords | {inner_size: 32})
    weights_casts = 2 * 3 * SHAPE["hidden_size"] * (256 - 32)  # both layouts, which all micro-batches share
    assert growth <= (weights_casts if "te_fp8" in keywords else 0)
    run("eager", BASE | SHAPE | keywords | {inner_size: 256})
    limit = 0.03 if "te_fp8" in keywords else 1e-5
    assert metric("wide", "grad_norm") == pytest.approx(metric("eager", "grad_norm"), rel=limit)


@slow
def test_the_delta_net_keeps_nothing_but_its_projection_for_wider_keys():
    narrow, wide = (kept(str(size), DELTA_NET | {"linear_key_head_dim": size}) for size in (8, 72))
    queries_and_keys = 2 * DELTA_NET["linear_num_key_heads"] * (72 - 8)
    assert wide - narrow == 4 * queries_and_keys * SHAPE["micro_batch_size"] * SHAPE["seq_length"]
