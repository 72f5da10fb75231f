import math
from functools import partial

import pytest
import torch

from benchmarks.engine_runs import stored
from pretrain_engine.optim import muon
from pretrain_engine.optim.beside_adamw import BesideAdamW
from tests.runs import metric, refusal, run

MUON = {"optimizer": "muon", "lr": 1e-2, "adam_eps": 1e-4}
EXPERTS = {"num_experts": 4, "num_layers": 2}


def test_updates_are_those_of_torchs_muon_and_adamw():
    torch.manual_seed(0)
    stack, vector = torch.nn.Parameter(torch.randn(2, 48, 16)), torch.nn.Parameter(torch.randn(7))
    copies = [torch.nn.Parameter(each.detach().clone()) for each in (*stack, vector)]
    options, first = {"lr": 0.05, "weight_decay": 0.1}, stack.detach().clone()
    rule = partial(muon.update, shape=(-1, 48, 16), momentum=0.9, dtype=torch.float32)
    optimizers = (
        BesideAdamW([{"params": [stack, vector], **options}], {stack: rule}),
        torch.optim.Muon(copies[:2], momentum=0.9, adjust_lr_fn="match_rms_adamw", **options),
        torch.optim.AdamW(copies[2:], **options),
    )
    for _ in range(4):
        stack.grad, vector.grad = torch.randn_like(stack), torch.randn_like(vector)
        for copy, gradient in zip(copies, (*stack.grad, vector.grad), strict=True):
            copy.grad = gradient.clone()
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(vector, copies[2])
    assert (stack - torch.stack(copies[:2])).norm() < 0.02 * (stack - first).norm(), "torch's rounds to BF16"


def test_a_step_moves_the_hidden_matrices_by_muon_and_the_rest_by_adamw(on_text):
    keywords = on_text | MUON | EXPERTS | {"train_iters": 1, "weight_decay": 0, "adam_eps": 1e-12}
    before, after = (stored(run(str(lr), keywords, lr=lr, min_lr=0).checkpoint) for lr in (0, 1e-2))
    step = {key: (after[key] - before[key]) / 1e-2 for key in before if not key.startswith("optimizer")}
    gate = step["decoder.layers.mlp.experts.experts.linear_fc1.weight"][0, 0, :64]
    assert 0.6 < torch.linalg.svdvals(gate / (0.2 * math.sqrt(64)))[:8].min() < 1.25
    for key in ("output_layer.weight", "decoder.layers.mlp.router.weight"):
        assert step[key].abs().median() == pytest.approx(1, abs=0.01)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "layout"),
    [({}, {}), ({}, {"pp": 2}), ({}, {"cp": 2}), (EXPERTS, {"ep": 2, "moe_grouped_gemm": False})],
)
def test_a_layout_changes_nothing_also_on_a_resume(worlds, on_text, model, layout):
    keywords = on_text | MUON | model
    run("one", keywords)
    worlds(2).run(run, ".", keywords | layout, exit_interval=2)
    run(".", keywords)
    assert metric(".") == pytest.approx(metric("one"), rel=1e-5)
    assert metric(".")[-1] < metric(".")[0] - 0.5


def test_a_resume_is_exact_in_bf16(on_text):
    keywords = on_text | MUON | {"bf16": True}
    whole = stored(run("whole", keywords).checkpoint)
    run(".", keywords, exit_interval=2)
    torch.testing.assert_close(stored(run(".", keywords).checkpoint), whole, rtol=0, atol=0)


def test_what_would_split_a_matrix_is_refused(on_text):
    assert "needs whole matrices" in refusal(".", on_text | MUON, tp=2)
    assert "needs optimizer='adam'" in refusal(".", on_text | MUON, use_distributed_optimizer=True)
    assert "no effect without optimizer='muon'" in refusal(".", on_text, muon_momentum=0.9)
