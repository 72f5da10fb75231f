"""Forecasts a device's peak tensor memory, by adding up what each kernel keeps for the backward pass."""

from dataclasses import dataclass
from itertools import accumulate

from pretrain_engine.config.keywords import Settings
from pretrain_engine.config.model_keywords import complete
from pretrain_engine.config.parameters import Parameters
from pretrain_engine.config.sizing import chunk_size, keeps_logit_grads, mask_shape, padded_vocabulary, query_block
from pretrain_engine.planning.layout import Layout


@dataclass(frozen=True)
class Stage:
    """Bytes on one device of a pipeline stage, at its peak."""

    layers: int
    parameters: int
    weights: int
    gradients: int
    optimizer: int
    activations: int
    logits: int  # with all else that the embedding and the output head hold for a moment
    offloaded: int = 0  # of the optimizer, in host memory

    @property
    def lasting(self) -> int:
        return self.weights + self.gradients + self.optimizer

    @property
    def total(self) -> int:
        return self.lasting + self.activations + self.logits


class Forecast:
    def __init__(self, settings: Settings, vocab_size: int, *, is_gpu: bool) -> None:
        s = self.settings = settings
        keywords = s.as_keywords() | {"vocab_size": vocab_size}
        self.model, self.parameters, self.is_gpu = complete(keywords), Parameters.of(keywords), is_gpu
        self.is_16_bit = s.fp16 or (is_gpu if s.bf16 is None else s.bf16)
        self.uses_te = is_gpu and s.transformer_impl != "local"
        self.width = 2 if self.is_16_bit else 4  # bytes of a weight or an activation
        self.is_sparse: list[int] = self.model["moe_layer_freq"] if self.model["num_experts"] else [0] * s.num_layers
        self._sparse_before = [0, *accumulate(self.is_sparse)]
        tables = self.parameters.embedding * (2 if s.untie_embeddings_and_output_weights else 1)
        halved = sum(s.flags.get(name, "fp32") != "fp32" for name in ("exp_avg_dtype", "exp_avg_sq_dtype"))
        self._moments = {"adam": 2 - halved / 2, "sgd": 1, "muon": 1 + tables / self.parameters.total}[s.optimizer]

    @property
    def checkpoint_bytes(self) -> int:
        state = 0 if self.settings.no_save_optim else 4 * (self._moments + self.is_16_bit)
        return int(self.parameters.total * (self.width + state))

    def stages(self, layout: Layout) -> list[Stage]:
        counts = layout.layer_counts(self.settings.num_layers)
        kept = [self._kept_by_layer(layout, is_sparse) for is_sparse in range(1 + any(self.is_sparse))]
        stages = []
        for number, (first, count) in enumerate(zip(accumulate([0, *counts]), counts, strict=False)):
            size = count // layout.chunks
            starts = [first] if layout.chunks == 1 else [(n * layout.pp + number) * size for n in range(layout.chunks)]
            last = len(self.is_sparse)
            sparse = sum(
                self._sparse_before[min(last, at + size)] - self._sparse_before[min(last, at)] for at in starts
            )
            stages.append(self._stage(layout, number, count - sparse, sparse, kept))
        return stages

    def _vocabulary_rows(self, layout: Layout) -> int:
        """On one device."""
        return padded_vocabulary(self.model["vocab_size"], self.settings.flags, layout.tp) // layout.tp

    def _stage(self, layout: Layout, number: int, dense: int, sparse: int, kept: list[float]) -> Stage:
        s, p, width, layers = self.settings, self.parameters, self.width, dense + sparse
        is_first, is_last, rows = number == 0, number == layout.pp - 1, self._vocabulary_rows(layout)
        tables = is_first + is_last if s.untie_embeddings_and_output_weights else is_first or is_last
        table = rows * s.hidden_size
        plain = (layers * p.attention + dense * p.dense_mlp + sparse * p.shared_expert) / layout.tp
        plain += layers * p.norms + sparse * p.router + tables * table + is_first * p.positions
        routed = sparse * (s.num_experts or 0) * p.expert / (layout.ep * layout.expert_tp)
        owned = plain + routed
        if s.use_distributed_optimizer:
            groups = s.flags.get("num_distributed_optimizer_instances", 1)
            owned = groups * (plain / (layout.replicas * layout.cp) + routed / layout.expert_replicas)
        has_16_bit_gradients = s.flags.get("grad_reduce_in_bf16") or (
            s.fp16 and not s.flags.get("accumulate_allreduce_grads_in_fp32")
        )
        fp8_copies = (plain + routed - tables * table) * (2 if s.te_fp8 and self.is_gpu else 0)
        if s.flags.get("fp8_param_gather"):  # the FP8 weights and their transposes stand in for the 16-bit ones
            fp8_copies = 0

        tokens = layout.micro_batch_size * s.seq_length // layout.cp
        stream = tokens * s.hidden_size * width / (layout.tp if layout.sp else 1)  # one tensor between two layers
        whole = dense * kept[0] + sparse * kept[-1]
        largest, recomputed = max(kept[0] * bool(dense), kept[-1] * bool(sparse)), 0.0
        if layout.recomputes and layers:
            group = min(s.flags.get("recompute_num_layers", 1), layers)
            if s.flags.get("recompute_method") == "block":
                whole, recomputed = whole * (1 - group / layers) + group * stream, 0 if group < layers else largest
            else:
                whole, recomputed = -(-layers // group) * stream, group * largest
        held = (whole + 2 * stream * layout.chunks) * self._in_flight(layout, number) + self._attention_mask(layout)
        in_a_layer = recomputed + self._backward_of_layer(layout, tokens, dense, sparse)

        # The peak comes in the output head, in a layer's backward pass, in the embedding's, or in the update.
        moments = [(held + in_a_layer, 0.0)]
        of_table = 4 * rows * s.hidden_size * (not self.is_gpu and not s.normalize_output_layer)
        if is_last:
            moments.append((held, self._head(tokens, rows) - of_table))
        if is_first and self.uses_te:  # the `local` kernels add its rows in place
            moments.append((held - whole, table * width * (2 if tables == 1 and is_last else 1)))
        if has_16_bit_gradients:
            moments.append((owned * 4, 0))
        activations, logits = max(moments, key=sum)
        if is_last and not self.is_gpu:  # the CPU keeps both of the head's buffers
            logits += 4 * chunk_size(tokens, rows, is_cpu=True) * rows + of_table
        offloaded = owned * 4 * self._moments * (s.optimizer_cpu_offload and self.is_gpu)
        return Stage(
            layers=layers,
            parameters=int(plain + routed),
            weights=int((plain + routed) * width + fp8_copies),
            gradients=int((plain + routed) * (2 if has_16_bit_gradients else 4)),
            optimizer=int(owned * 4 * (self._moments + self.is_16_bit) - offloaded),
            offloaded=int(offloaded),
            activations=int(activations),
            logits=int(logits),
        )

    def _in_flight(self, layout: Layout, number: int) -> float:
        """The micro-batches whose activations a stage holds at once."""
        count, behind = layout.micro_batches(self.settings.global_batch_size), layout.pp - 1 - number
        if layout.chunks == 1:
            return min(count, behind + 1)
        return min(count, (2 * behind + (layout.chunks - 1) * layout.pp + 1) / layout.chunks)

    def _kept_by_layer(self, layout: Layout, is_sparse: int) -> float:
        """For one micro-batch."""
        s, m, width = self.settings, self.model, self.width
        tokens, hidden = layout.micro_batch_size * s.seq_length / layout.cp, s.hidden_size
        share = 1 / layout.tp if layout.sp else 1
        dropped = self._recomputed_modules(layout)
        gemm_input = 1 if s.te_fp8 and self.is_gpu else width
        # The engine's own GEMMs keep their input gathered.
        is_gathered = not self.uses_te and (s.te_fp8 or not self.is_gpu)
        norms = 2 * hidden * (width * share + gemm_input * (1 if is_gathered else share) * ("layernorm" not in dropped))

        queries = s.num_attention_heads * m["kv_channels"] / layout.tp
        keys = m["kv_channels"] * max(1, s.num_query_groups / layout.tp)
        inner = width if self.is_gpu else 4  # a CPU attends in FP32
        attention = inner * (2 * queries + 2 * keys) + (gemm_input * queries if gemm_input != inner else 0)
        if inner == width and not self.uses_te:  # the value is a view, which keeps the whole projection
            attention += width * (queries + keys) * (s.position_embedding_type in ("rope", "yarn"))
        if m["qk_layernorm"]:
            attention += width * (queries + (0 if inner == width and not self.uses_te else queries + 2 * keys))
        if layout.cp > 1 and not self.uses_te:  # gathered keys and values, and the halves' results beside the whole
            attention += inner * (2 * keys * (layout.cp - 1) + queries)
        dropout = (2 * hidden * share * (1 if self.is_gpu else width)) if s.hidden_dropout else 0
        if s.attention_dropout and not self.is_gpu:  # no fused kernel there has it
            dropout += 3 * 4 * s.seq_length * s.num_attention_heads / layout.tp

        gate = 2 if m["swiglu"] or m["quick_geglu"] else 1
        if not is_sparse:
            mlp = 0 if "mlp" in dropped else (gate * width + gemm_input) * s.ffn_hidden_size / layout.tp
        elif "moe" in dropped:
            mlp = 0
        else:
            routes = m["moe_router_topk"] * share * layout.expert_tp  # that reach this device, for each token
            narrow = m["moe_ffn_hidden_size"] / layout.expert_tp
            between = gate * width + gemm_input
            mlp = routes * (hidden * gemm_input + narrow * between)
            mlp += (gate * width + gemm_input) * (m["moe_shared_expert_intermediate_size"] or 0) / layout.tp
            mlp += 3 * 4 * m["num_experts"] * share
        return float(tokens * (norms + attention + dropout + mlp))

    def _recomputed_modules(self, layout: Layout) -> list[str]:
        flags = self.settings.flags
        modules = flags.get("recompute_modules", []) if flags.get("recompute_granularity") == "selective" else []
        return [] if layout.recomputes else [*modules, *["moe"] * bool(flags.get("moe_layer_recompute"))]

    def _backward_of_layer(self, layout: Layout, tokens: int, dense: int, sparse: int) -> float:
        """The gradients that pass through the widest part, and one weight's gradient before it is added up."""
        s, m, p = self.settings, self.model, self.parameters
        size = self.width if self.is_gpu else 4 + (self.width == 2) * 2
        passing = tokens * 2 * s.ffn_hidden_size / layout.tp + p.dense_mlp * 2 / 3 / layout.tp if dense else 0
        if sparse:
            routed = tokens * m["moe_router_topk"] / (layout.tp if layout.sp else 1)
            through = routed * max(2 * m["moe_ffn_hidden_size"], 2 * s.hidden_size * layout.expert_tp)
            passing = max(passing, through + m["num_experts"] * p.expert * 2 / 3 / (layout.ep * layout.expert_tp))
        return float(size * passing)

    def _attention_mask(self, layout: Layout) -> int:
        """All layers share it. A GPU's 16-bit kernels need none but for ALiBi."""
        s, window = self.settings, self.model["window_size"]
        is_alibi = s.position_embedding_type == "alibi"
        has_flash = self.is_gpu and self.is_16_bit and (s.use_flash_attn or self.uses_te)
        if not is_alibi and (has_flash or not (window or layout.cp > 1)):
            return 0
        window_left = window[0] if window and window[0] >= 0 else None
        rows, columns = mask_shape(s.seq_length, window_left, query_block(is_cpu=not self.is_gpu))
        heads = s.num_attention_heads // layout.tp if is_alibi else 1
        return heads * rows * columns * (self.width if self.is_gpu else 4)

    def _head(self, tokens: int, rows: int) -> float:
        """It takes the FP32 gradients of its weight and of its input along with the loss."""
        s = self.settings
        numbers = (rows + tokens) * s.hidden_size
        logits = chunk_size(tokens, rows, is_cpu=not self.is_gpu) * rows * (4 + 2 * self.is_16_bit) * self.is_gpu
        if self.is_gpu and self.is_16_bit and not s.fp16 and keeps_logit_grads(tokens, s.hidden_size):
            numbers, logits = 0, rows * (2 * tokens + 4 * chunk_size(tokens, rows, is_cpu=False))
        copies = 0 if not self.is_16_bit else 2 if self.is_gpu else 4
        normalised = rows * s.hidden_size * (2 * 4 + self.width) * s.normalize_output_layer
        return numbers * (4 + copies) + logits + normalised
