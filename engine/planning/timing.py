"""Estimates a step's time from a card's data sheet. It has not been held against a GPU."""

from math import log2

from pretrain_engine.config.sizing import ModelShape
from pretrain_engine.planning.cards import CARDS, DEVICES_A_NODE, Card
from pretrain_engine.planning.layout import Layout
from pretrain_engine.planning.memory import Forecast

LARGEST_MICRO_BATCH, MOST_CHUNKS = 64, 5  # that a search tries
_OF_PEAK, _OF_BANDWIDTH, _FP8_GAIN = 0.55, 0.7, 1.3
_WAITING = 0.02  # for each doubling of the devices that work in step
_HALF_SPEED_SIZE = 128  # a GEMM with a side of this length runs at half speed


def assumptions(card: Card) -> str:
    like = card if card.tflops else CARDS["h100"]
    return (
        f"Times assume {_OF_PEAK:.0%} of {like.tflops:g} TFLOP/s in large GEMMs and less in small ones, "
        f"FP8 {_FP8_GAIN} times that, {DEVICES_A_NODE} devices a node, and {_OF_BANDWIDTH:.0%} of {like.link / 1e9:g} "
        f"GB/s within a node and of {like.network / 1e9:g} GB/s a device between nodes. They count the pipeline's "
        f"bubble, recomputation, communication and {_WAITING:.0%} of waiting for each doubling of tp, cp or pp. They "
        "take experts as evenly loaded, and leave out validation and restarts. None of this has been measured on a GPU."
    )


class Timing:
    def __init__(self, forecast: Forecast, card: Card) -> None:
        s, m = forecast.settings, forecast.model
        self._forecast, self._card = forecast, card if card.tflops else CARDS["h100"]
        self._sparse = sum(forecast.is_sparse)
        active = m["moe_router_topk"] * (m["moe_ffn_hidden_size"] or 0) + (
            m["moe_shared_expert_intermediate_size"] or 0
        )
        self.flops_per_token = ModelShape(
            layers=s.num_layers,
            hidden=s.hidden_size,
            ffn=s.ffn_hidden_size,
            heads=s.num_attention_heads,
            groups=s.num_query_groups,
            head_size=m["kv_channels"],
            gated=m["swiglu"] or m["quick_geglu"],
            vocabulary=m["vocab_size"],
            expert_layers=self._sparse,
            experts=s.num_experts or 0,
            active_ffn=active,
        ).flops_per_token(s.seq_length)

    def _bandwidth(self, span: int) -> float:
        """Of a group that lies across this many neighbouring devices."""
        return _OF_BANDWIDTH * (self._card.link if span <= DEVICES_A_NODE else self._card.network)

    def least_seconds(self, split: Layout) -> float:
        """No micro-batch size and no interleaving makes a step of this split faster."""
        return self.step_seconds(split, is_ideal=True)

    def step_seconds(self, layout: Layout, *, is_ideal: bool = False) -> float:
        f, s, m, p = self._forecast, self._forecast.settings, self._forecast.model, self._forecast.parameters
        tokens, tp, cp, pp, ep = (
            layout.micro_batch_size * s.seq_length / layout.cp,
            layout.tp,
            layout.cp,
            layout.pp,
            layout.ep,
        )
        rows = tokens * m["moe_router_topk"] * ep / tp / s.num_experts if s.num_experts else tokens
        rate = (self._card.tflops or 0) * 1e12 * _OF_PEAK * (_FP8_GAIN if s.te_fp8 else 1) / (1 if f.is_16_bit else 8)
        rows *= min(LARGEST_MICRO_BATCH, layout.micro_batches(s.global_batch_size)) if is_ideal else 1
        rate /= (1 + _HALF_SPEED_SIZE / rows) * (1 + _HALF_SPEED_SIZE * tp / s.hidden_size)

        passes = 4 if layout.recomputes else 3  # the backward one counts as two
        head, stream = 6 * p.embedding, tokens * s.hidden_size * f.width
        layer = tokens * (self.flops_per_token - head) / s.num_layers * passes / 3 / tp / rate
        layer += (passes - 1) * 4 * stream * (tp - 1) / tp / self._bandwidth(tp)
        keys = 2 * tokens * (cp - 1) * m["kv_channels"] * max(1, s.num_query_groups / tp) * f.width
        layer += passes * keys / self._bandwidth(tp * cp) / 2  # half of it behind the attention
        routed = stream / tp * m["moe_router_topk"] * (1 - 1 / (ep * layout.expert_tp)) * layout.expert_tp
        layer += self._sparse / s.num_layers * (passes - 1) * 2 * routed / self._bandwidth(ep * layout.expert_tp)

        counts = layout.layer_counts(s.num_layers)
        slowest = max(max(counts) * layer, counts[-1] * layer + tokens * head / tp / rate)
        slowest += (pp > 1) * 2 * layout.chunks * stream / tp / self._bandwidth(layout.devices)
        working = slowest * (
            layout.micro_batches(s.global_batch_size) + (pp - 1) / (MOST_CHUNKS if is_ideal else layout.chunks)
        )

        working *= 1 + _WAITING * log2(tp * cp * pp)

        experts = self._sparse * (s.num_experts or 0) * p.expert
        shared = (p.total - experts) / (tp * pp) * (1 - 1 / (layout.replicas * cp))
        shared += experts / (layout.expert_tp * ep * pp) * (1 - 1 / layout.expert_replicas)
        exchange = shared * (4 + f.width) / self._bandwidth(layout.devices // pp)
        return float(
            working + max(0 if is_ideal else exchange - slowest, exchange / 10)
        )  # one micro-batch's work can hide it
