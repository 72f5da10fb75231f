"""Document isolation under Transformer Engine, whose causal attention ignores a plain mask."""

from typing import Any

import torch
from megatron.core.packed_seq_params import PackedSeqParams

from pretrain_engine.kernels.attention import FusedAttention, holds_document_ids, require_isolation
from pretrain_engine.kernels.causal import document_bounds


def with_isolation(te_attention: type) -> type:
    """A subclass of Megatron's TE attention that hands it the documents as packed sequences.

    Only this module sees the packed form, so the pipeline's shapes and RoPE stay as they are.
    """

    class IsolatingAttention(te_attention):
        def __init__(self, config: Any, *args: Any, **kwargs: Any) -> None:
            super().__init__(config, *args, **kwargs)
            # Under cp, TE wants every document padded and split evenly over the ranks. In FP32 it
            # makes a score matrix for each. The `local` attention does neither, and has no weights.
            suits_te = config.context_parallel_size == 1 and config.params_dtype != torch.float32
            self.local = None if suits_te else FusedAttention(config, **kwargs)

        def forward(
            self,
            query: torch.Tensor,  # [sequence, batch, heads, head size]
            key: torch.Tensor,
            value: torch.Tensor,
            attention_mask: torch.Tensor | None,
            attn_mask_type: Any,
            **kwargs: Any,
        ) -> Any:
            if attention_mask is None or not holds_document_ids(attention_mask):
                require_isolation(None, kwargs.get("packed_seq_params"))
                return super().forward(query, key, value, attention_mask, attn_mask_type, **kwargs)
            if self.local is not None:
                return self.local(query, key, value, attention_mask, attn_mask_type, **kwargs)
            length, batch = query.shape[:2]
            ends = [row * length + end for row, ids in enumerate(attention_mask) for end in document_bounds(ids)[1:]]
            bounds = torch.tensor([0, *ends], dtype=torch.int32).to(query.device, non_blocking=True)
            kwargs["packed_seq_params"] = PackedSeqParams(
                qkv_format="thd",
                cu_seqlens_q=bounds,
                cu_seqlens_kv=bounds,
                max_seqlen_q=length,
                max_seqlen_kv=length,
            )
            packed = (tensor.transpose(0, 1).flatten(0, 1).contiguous() for tensor in (query, key, value))
            context = super().forward(*packed, None, attn_mask_type, **kwargs)
            return context.reshape(batch, length, -1).transpose(0, 1).contiguous()

    return IsolatingAttention
