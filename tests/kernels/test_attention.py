from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.enums import AttnMaskType

from pretrain_engine import ConfigError
from pretrain_engine.kernels.attention import FusedAttention
from pretrain_engine.kernels.causal import causal_attention, document_bounds
from pretrain_engine.kernels.packed_attention import with_isolation
from tests.kernels.watching import Watch

CONFIG = TransformerConfig(num_layers=1, hidden_size=32, num_attention_heads=4, num_query_groups=2, attention_dropout=0)
IDS = torch.tensor([[0] * 5 + [1] + [2] * 6, [0] * 9 + [1] * 3], dtype=torch.int32)
CAUSAL = torch.ones(12, 12).tril().bool().expand(2, 1, 12, 12)
ISOLATED = CAUSAL & (IDS[:, None, :, None] == IDS[:, None, None, :])


def inputs(length=12):
    """[sequence, batch, heads, head size]"""
    torch.manual_seed(0)
    return [torch.randn(length, 2, heads, 8, requires_grad=True) for heads in (4, 2, 2)]


def by_formula(query, key, value, visible):
    key, value = key.repeat_interleave(2, 2), value.repeat_interleave(2, 2)
    scores = torch.einsum("sbhd,tbhd->bhst", query, key) / 8**0.5
    return torch.einsum("bhst,tbhd->sbhd", scores.masked_fill(~visible, -torch.inf).softmax(-1), value).flatten(2)


def assert_same(result, expected, tensors):
    torch.testing.assert_close(result, expected)
    direction = torch.randn_like(expected)
    torch.testing.assert_close(*(torch.autograd.grad(each, tensors, direction) for each in (result, expected)))


@pytest.mark.parametrize("flash", [True, False])
@pytest.mark.parametrize(
    ("mask", "kind", "visible"),
    [
        (None, AttnMaskType.causal, CAUSAL),
        (IDS, AttnMaskType.causal, ISOLATED),
        (~ISOLATED, AttnMaskType.causal, ISOLATED),
        (None, AttnMaskType.no_mask, torch.ones_like(CAUSAL)),
    ],
)
def test_attention_is_the_formula(mask, kind, visible, flash):
    tensors = inputs()
    assert_same(FusedAttention(CONFIG, kind, flash=flash)(*tensors, mask), by_formula(*tensors, visible), tensors)


def test_packed_sequences_from_a_users_forward_step():
    tensors = inputs()
    packing = PackedSeqParams(qkv_format="thd", cu_seqlens_q=torch.tensor([0, 5, 6, 12, 12]))
    result = FusedAttention(CONFIG, AttnMaskType.causal)(*(t[:, 0] for t in tensors), None, packed_seq_params=packing)
    assert_same(result, by_formula(*tensors, ISOLATED)[:, :1], tensors)


@pytest.mark.parametrize("start", [0, 3, 6, 9])
@pytest.mark.parametrize("isolated", [False, True])
def test_a_later_run_of_queries_sees_what_it_should(start, isolated):
    tensors = inputs()
    query, key, value = (tensor.permute(1, 2, 0, 3) for tensor in tensors)
    documents = [document_bounds(ids) for ids in IDS] if isolated else None
    result = causal_attention(query[:, :, start : start + 3], key, value, start, documents)
    expected = by_formula(*tensors, ISOLATED if isolated else CAUSAL)[start : start + 3]
    assert_same(result.permute(2, 0, 1, 3).flatten(2), expected, tensors)


@pytest.mark.parametrize(("start", "documents"), [(0, None), (1536, None), (1536, [[0, 100, 2048]] * 2)])
def test_no_score_matrix_or_dense_mask_is_made(start, documents):
    query, key, value = (tensor.permute(1, 2, 0, 3) for tensor in inputs(2048))
    with Watch() as watch:
        causal_attention(query[:, :, start:], key, value, start, documents).sum().backward()
    assert watch.largest <= query.numel() < 512 * 1948
    assert watch.calls["_scaled_dot_product_flash_attention_for_cpu"] > 0


def test_isolation_that_a_forward_step_drops_is_an_error():
    with pytest.raises(ConfigError, match="gave the model no attention mask"):
        FusedAttention(CONFIG, AttnMaskType.causal, isolate=True)(*inputs(), None)


class PackedOnly(torch.nn.Module):
    """The contract of Megatron's TE attention for packed input: [tokens, heads, size] to [tokens, hidden]."""

    def __init__(self, config, **_):
        super().__init__()

    def forward(self, query, key, value, attention_mask, attn_mask_type, attention_bias, packed_seq_params):
        self.was_called = True
        assert (attention_mask, packed_seq_params.qkv_format) == (None, "thd")
        assert packed_seq_params.cu_seqlens_q.dtype == torch.int32
        spans = [slice(*ends) for ends in pairwise(packed_seq_params.cu_seqlens_q.tolist())]
        assert max(span.stop - span.start for span in spans) <= packed_seq_params.max_seqlen_q
        pieces = [[tensor[span, None] for tensor in (query, key, value)] for span in spans]
        return torch.cat([by_formula(*piece, CAUSAL[0, 0, : len(piece[0]), : len(piece[0])]) for piece in pieces])[:, 0]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_te_gets_documents_as_packed_sequences_except_in_fp32(dtype):
    tensors = inputs()
    config = replace(CONFIG, params_dtype=dtype)
    attention = with_isolation(PackedOnly)(config=config, attn_mask_type=AttnMaskType.causal)
    result = attention(*tensors, IDS, attn_mask_type=AttnMaskType.causal, attention_bias=None, packed_seq_params=None)
    assert_same(result, by_formula(*tensors, ISOLATED), tensors)
    assert hasattr(attention, "was_called") == (dtype != torch.float32)
