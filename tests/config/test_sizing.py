import pytest
import torch
from megatron.core.transformer import TransformerConfig
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import plain_transformers, step_time
from pretrain_engine.config.sizing import ModelShape, peak_tflops

LAYERS = {
    "num_layers": 2,
    "hidden_size": 64,
    "ffn_hidden_size": 128,
    "num_attention_heads": 4,
    "num_query_groups": 2,
}


def test_flops_are_those_that_torch_counts_with_attention_at_half():
    model = plain_transformers.new_model(step_time.keywords_of("tiny", 1))
    model.set_attn_implementation("eager")  # batched products over the whole square
    with FlopCounterMode(display=False) as counter:
        model(torch.zeros(1, 64, dtype=torch.long)).logits.sum().backward()
    counted = counter.get_flop_counts()["Global"]
    expected = (counted[torch.ops.aten.mm] + counted[torch.ops.aten.bmm] / 2) / 64
    shape = ModelShape.of(TransformerConfig(**LAYERS, gated_linear_unit=True), 512)
    assert shape.flops_per_token(64) == pytest.approx(expected, rel=1e-4)  # RoPE's angles are a product too


def test_only_active_experts_count():
    def flops(**experts):
        return ModelShape.of(TransformerConfig(**LAYERS, add_bias_linear=False, **experts), 512).flops_per_token(64)

    # Two experts of 32 and a shared one of 64 are as wide as the dense layer. The router is all that is added.
    experts = {"num_moe_experts": 8, "moe_ffn_hidden_size": 32, "moe_shared_expert_intermediate_size": 64}
    assert flops(**experts, moe_layer_freq=[0, 1]) - flops() == 6 * 64 * 8


def test_peak_is_known_only_for_known_cards():
    cards = (
        "NVIDIA H100 80GB HBM3",
        "NVIDIA H100 PCIe",
        "NVIDIA A100-SXM4-80GB",
        "NVIDIA RTX A1000 Laptop",
        "CPU",
    )
    assert [peak_tflops(card) for card in cards] == [989, 756, 312, None, None]
