"""Weights that must be equal on several ranks are compared at each save."""

import pytest
import torch

from pretrain_engine import Callback
from pretrain_engine.checkpoints.replicas import Replicas, checksum
from pretrain_engine.runtime.device import CPU
from pretrain_engine.runtime.ranks import join
from tests.evaluation.own_models import with_an_unsummed_gain
from tests.runs import NO_TOKENIZER, failure, names, run


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("size", [1, 7, 4096, 10_001])
def test_a_checksum_sees_each_bit_and_a_swap_and_not_the_place_in_memory(dtype, size):
    values = torch.randn(size + 1, generator=torch.Generator().manual_seed(0)).to(dtype)[1:]
    assert checksum(values) == checksum(values.clone())
    for byte in {0, values.nbytes // 2, values.nbytes - 1}:
        for bit in (1, 128):
            flipped = values.clone()
            flipped.view(torch.uint8)[byte] ^= bit
            assert checksum(flipped) != checksum(values)
    assert size == 1 or checksum(values.flip(0)) != checksum(values)


class FlipsABit(Callback):
    """As a faulty memory would, on one rank after step 2."""

    def __init__(self, rank, name):
        self.rank, self.name = rank, name

    def on_step_end(self, run, record):
        if (run.rank, run.iteration) == (self.rank, 2):
            run.models[0].get_parameter(self.name).data.view(-1).view(torch.uint8)[4] ^= 1


TIED = {"pp": 2, "untie_embeddings_and_output_weights": False}
QKV = "decoder.layers.1.self_attention.linear_qkv.weight"


@pytest.mark.parametrize(
    ("processes", "layout", "name", "words"),
    [
        (2, {}, QKV, "decoder.layers.self_attention.linear_qkv.weight of layer 1 differs between rank 0 and rank 1"),
        (2, {"tp": 2, "bf16": True}, "decoder.final_layernorm.weight", "final_layernorm.weight differs between"),
        (2, TIED, "output_layer.weight", "embedding.word_embeddings.weight differs between rank 0 and rank 1"),
        (4, {"use_distributed_optimizer": False}, QKV, "differs between ranks 0, 2, 3 and rank 1"),
    ],
    ids=["dp", "tp", "tied", "four"],
)
def test_a_flipped_bit_stops_the_run_and_is_not_published(worlds, processes, layout, name, words):
    said = worlds(processes).run(failure, ".", NO_TOKENIZER | layout, save_interval=1, callbacks=[FlipsABit(1, name)])
    assert said == [said[0]] * processes
    assert said[0].startswith("Step 2 is not saved") and words in said[0]
    assert names() == [1]


def test_a_parameter_that_is_never_summed_over_tp_is_named(worlds):
    (said, _) = worlds(2).run(failure, ".", NO_TOKENIZER, tp=2, model_provider=with_an_unsummed_gain)
    assert "gain differs between rank 0 and rank 1" in said
    assert names() == []


class Disturbs(Callback):
    def on_train_end(self, run):
        replicas = Replicas(run.models, join(CPU, None, 120))
        weight, self.found = run.models[0].decoder.final_layernorm.weight.data, []
        for ranks, change in (((1, 3), 1e-6), ((1, 3), 0.1), ((3,), 1e-6)):
            before = weight.clone()
            weight += change * (run.rank in ranks)
            self.found += [each.may_be_rounding for each in replicas.differences()]
            weight.copy_(before)


def judged():
    disturbs = Disturbs()
    run(".", NO_TOKENIZER, tp=2, train_iters=1, overlap_param_gather=False, save=None, callbacks=[disturbs])
    return disturbs.found


def test_only_a_tiny_difference_between_whole_tp_ranks_may_be_a_gpus_rounding(worlds):
    assert worlds(4).run(judged)[0] == [True, False, False]
