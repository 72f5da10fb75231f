"""Multi-token prediction on the last pipeline stage, through the fused head.

Module k joins the hidden state at position i with the embedding of token i + k, and predicts token i + k + 1. As in the
DeepSeek-V3 paper, each module's summed loss is divided by the main loss's token count, and the modules' are averaged.
"""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.fp8_utils import get_fp8_context
from megatron.core.models.common.embeddings.language_model_embedding import LanguageModelEmbedding
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_layer_specs
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.moe.router import Router
from megatron.core.transformer.multi_token_prediction import MTPLossAutoScaler
from megatron.core.transformer.spec_utils import build_module

from pretrain_engine.config.errors import ConfigError, Problem
from pretrain_engine.kernels import zigzag
from pretrain_engine.kernels.attention import holds_document_ids
from pretrain_engine.kernels.head import LossHead, masked_sum, only_for_the_sum
from pretrain_engine.layers.stage import ReplicatedLinear, Stage, refuse_packed_form
from pretrain_engine.models import mtp
from pretrain_engine.runtime.megatron_compat import surgery


class MtpLoss:
    """Sums the modules' losses over a step, for the log."""

    def __init__(self, device: torch.device | str) -> None:
        self._sums = torch.zeros(2, device=device)

    def note(self, total: torch.Tensor, count: torch.Tensor) -> None:
        self._sums += torch.stack([total.detach(), count])

    def take(self) -> dict[str, torch.Tensor]:
        """The mean of all predictions since the last call, before its weight. Every rank must call it."""
        dist.all_reduce(self._sums)  # each tp rank has counted the same tokens, which the mean cancels
        total, count = self._sums.double()
        self._sums.zero_()
        return {"mtp_loss": total / torch.where(count == 0, 1, count)}


class PredictionModule(MegatronModule):
    def __init__(self, stage: Stage, depth: int) -> None:
        config = stage.config
        super().__init__(config)
        self.enorm = stage.norm(config.hidden_size)
        self.hnorm = stage.norm(config.hidden_size)
        self.eh_proj = ReplicatedLinear(config, 2 * config.hidden_size, config.hidden_size)
        uses_te = stage.settings.transformer_impl == "transformer_engine"
        last_spec = get_gpt_decoder_layer_specs(surgery.for_stock_specs(config), uses_te, None, config.qk_l2_norm)[-1]
        # With the last layer's number, it has that layer's window, RoPE and kind of attention.
        self.layer = build_module(
            last_spec, config=config, layer_number=config.num_layers, add_layer_offset=False, pg_collection=stage.groups
        )
        self.final_layernorm = stage.norm(config.hidden_size)
        for router in self.layer.modules():
            if isinstance(router, Router):  # its statistics get a row of their own
                router.is_mtp_layer = True
                router.mtp_layer_number = depth

    def forward(self, embedded: torch.Tensor, hidden: torch.Tensor, **for_the_layer: Any) -> Any:
        joined = self.eh_proj(torch.cat([self.enorm(embedded), self.hnorm(hidden)], -1))
        with get_fp8_context(self.config, self.config.num_layers - 1):
            result, _ = self.layer(joined, **for_the_layer)
        return self.final_layernorm(result)


class PredictionModules(MegatronModule):
    def __init__(self, stage: Stage) -> None:
        super().__init__(stage.config)
        for index in range(len(stage.spec.prediction_modules)):
            self.add_module(str(index), PredictionModule(stage, index + 1))


class _Shifts:
    """A micro-batch's tokens and labels further on. Under cp those may be another rank's. All are [batch, sequence]."""

    def __init__(self, call: dict[str, Any], cp_group: Any) -> None:
        self._cp_group = cp_group
        self._tokens = self._whole(call["input_ids"])
        if call.get("loss_mask") is None:
            self._mask = torch.ones_like(self._tokens, dtype=torch.float32)
        else:
            self._mask = self._whole(call["loss_mask"].reshape(call["input_ids"].shape).float())
        if call.get("labels") is None:  # the user takes a loss from the logits
            self._labels = _ahead(self._tokens, 1)
            self._mask = self._mask * _ahead(torch.ones_like(self._mask), 1)
        else:
            self._labels = self._whole(call["labels"])
        self._documents = None
        if holds_document_ids(call["attention_mask"]):
            self._documents = call["attention_mask"].to(self._tokens.device, non_blocking=True)

    def by(self, depth: int) -> list[torch.Tensor]:
        """The tokens to embed, those to predict, and the mask of the loss."""
        mask = _ahead(self._mask, depth)
        if self._documents is not None:
            mask = mask * (self._documents == _ahead(self._documents, depth + 1, -1))
        return [self._own(each) for each in (_ahead(self._tokens, depth), _ahead(self._labels, depth), mask)]

    def _whole(self, own: torch.Tensor) -> torch.Tensor:
        ranks = self._cp_group.size()
        if ranks == 1:
            return own
        shares = [own.new_empty(own.T.shape) for _ in range(ranks)]
        dist.all_gather(shares, own.T.contiguous(), group=self._cp_group)
        return zigzag.in_order(torch.cat(shares), ranks).T

    def _own(self, whole: torch.Tensor) -> torch.Tensor:
        ranks = self._cp_group.size()
        if ranks > 1:
            whole = zigzag.by_rank(whole.T, ranks).chunk(ranks)[self._cp_group.rank()].T
        return whole.contiguous()


def _ahead(rows: torch.Tensor, steps: int, beyond_the_end: int = 0) -> torch.Tensor:
    return F.pad(rows, (0, steps), value=beyond_the_end)[:, steps:]


def _embedded(gpt: Any, tokens: torch.Tensor) -> Any:
    """Without learned positions, which the hidden state has already."""
    table = gpt.embedding.word_embeddings
    rows = table(tokens)
    if table.reduce_scatter_embeddings:  # it has laid them out for sp itself
        return rows
    rows = rows.transpose(0, 1).contiguous()
    if gpt.config.sequence_parallel:
        return tensor_parallel.scatter_to_sequence_parallel_region(rows, group=gpt.pg_collection.tp)
    return rows


def _with_their_loss(gpt: Any, weight: float, log: MtpLoss, call: dict[str, Any]) -> Any:
    """The last layer's hidden states. Their backward pass starts that of the modules' loss too."""
    refuse_packed_form(call.get("packed_seq_params"), "mtp_num_layers")
    if not isinstance(gpt.output_layer, LossHead):
        cause = "mtp_num_layers needs the output layer and the loss of a stock GPTModel, and this model has its own."
        raise ConfigError(Problem(cause, "Remove one of them.", keywords=["mtp_num_layers"]))
    shifts = _Shifts(call, gpt.pg_collection.cp)
    table = gpt.shared_embedding_or_output_weight() if gpt.share_embeddings_and_output_weights else None
    modules = list(getattr(gpt, mtp.PREFIX).children())
    for_the_layer = {name: call[name] for name in ("attention_mask", "rotary_pos_emb")}
    hidden = call["hidden_states"]
    totals = []
    for depth, module in enumerate(modules, 1):
        tokens, labels, mask = shifts.by(depth)
        hidden = module(_embedded(gpt, tokens), hidden, **for_the_layer)
        scaled = hidden * gpt.config.mup_output_mult if gpt.config.use_mup else hidden
        losses = gpt.output_layer(
            scaled, weight=table, labels=labels, loss_mask=only_for_the_sum(mask), is_auxiliary=True
        )
        totals.append(masked_sum(losses, mask))
        log.note(totals[-1], mask.count_nonzero().float())
    return MTPLossAutoScaler.apply(call["hidden_states"], weight * torch.stack(totals).mean())


def install(stage: Stage, log: MtpLoss | None) -> None:
    """Without a `log` the modules do not train. Call it first, so that their layers get the other parts too."""
    gpt = stage.built
    if not stage.spec.prediction_modules:
        return
    if gpt.post_process:
        gpt.add_module(mtp.PREFIX, PredictionModules(stage))
    if not log:
        return
    stage.config.mtp_num_layers = len(stage.spec.prediction_modules)  # Megatron then scales the loss, and counts rows
    if not gpt.post_process:
        return
    if not gpt.pre_process:  # Megatron keeps this copy equal to the first stage's, as it does a tied output layer
        gpt.embedding = LanguageModelEmbedding(
            stage.config, gpt.vocab_size, gpt.max_sequence_length, "none", tp_group=stage.groups.tp
        )
        if gpt.share_embeddings_and_output_weights:
            gpt.output_layer.weight = None
    gpt.mtp_process = True
    surgery.predict_further_tokens(
        gpt, partial(_with_their_loss, gpt, stage.settings.value("mtp_loss_scaling_factor"), log)
    )


def freeze(stage: Stage) -> None:
    if hasattr(stage.built, mtp.PREFIX):
        getattr(stage.built, mtp.PREFIX).requires_grad_(False)
