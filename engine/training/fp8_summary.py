"""The start-up lines on FP8: what stays in 16 bits, and whether the rest gains more than its casts cost."""

from collections.abc import Iterator

from pretrain_engine.config.keywords import Settings
from pretrain_engine.kernels.selection import Selection
from pretrain_engine.models.layer import Layer
from pretrain_engine.models.spec import ModelSpec
from pretrain_engine.runtime.fast_kernels import Kernel

# Measured on an H100.
_16_BIT_FLOPS = 770e12
_FP8_FLOPS = 1277e12
_BANDWIDTH = 2.8e12
_PLAIN_CAST_BYTES = 14  # for each number, without the Triton kernels. It follows from the time of whole steps
# Counted from the kernels.
_TRITON_CAST_BYTES = 6
_GRADIENT_BYTES = 10  # for each weight and micro-batch, to add its gradient, which a 16-bit GEMM does by itself
_WEIGHT_CAST_BYTES = 6  # for each weight and step
_LAUNCH_SECONDS = 15e-6  # of a GPU, for the small kernels around one matrix's GEMMs

_ROUTED = "mlp.experts."
_LATENT = "_down_proj"
_ROW_PARALLEL = ("linear_proj.weight", "out_proj.weight", "linear_fc2.weight")


def fp8_summary(kernels: Selection, replicas: int) -> Iterator[tuple[str, str]]:
    s = kernels.settings
    if not s.te_fp8:
        return
    spec = ModelSpec.of(s.as_keywords() | {"vocab_size": 1})  # only its layers count here
    yield "not in FP8", "; ".join(_left_out(s, spec))
    if not kernels.device.is_gpu:
        yield "faster", "without te_fp8, which a CPU only emulates"
        return
    saved = sum(count * seconds_saved(layer, kernels, replicas) for layer, count in spec.layer_counts.items())
    if saved <= 0:
        yield "faster", "without te_fp8: at these widths and micro-batches, its casts cost more than its GEMMs gain"


def _left_out(s: Settings, spec: ModelSpec) -> Iterator[str]:
    yield "the output layer"
    yield "the attention between the projections"
    names = {name for layer in spec.layer_counts for name in layer.shapes()}
    if any(_LATENT in name for name in names):
        yield "the latents' down-projections"
    if any(layer.experts for layer in spec.layer_counts):
        yield "the routers and the routed experts" if s.transformer_impl == "local" else "the routers"


def _is_in_fp8(name: str, shape: tuple[int, ...], s: Settings) -> bool:
    if _ROUTED in name:
        return name.endswith(".weight") and s.transformer_impl != "local"
    return len(shape) == 2 and name.endswith(".weight") and not ("router" in name or _LATENT in name)


def seconds_saved(layer: Layer, kernels: Selection, replicas: int) -> float:
    """On a rank, for one micro-batch. It is an estimate, and negative where FP8 loses."""
    s = kernels.settings
    tokens = s.micro_batch_size * s.seq_length / s.cp
    micro_batches = max(1, s.batch_sizes[-1] // (s.micro_batch_size * replicas))
    has_triton = Kernel.TRITON_FP8_CASTS in kernels.kernels
    is_swiglu_fused = has_triton and Kernel.COMPILED_LAYERS in kernels.kernels and s.swiglu and s.disable_bias_linear
    saved = 0.0
    for name, shape in layer.shapes().items():
        if not _is_in_fp8(name, shape, s):
            continue
        outputs, inputs = shape[-2:]
        count, rows = 1.0, tokens
        if layer.experts and _ROUTED in name:
            count = layer.experts.count / s.ep
            rows = tokens * layer.experts.topk / count
        weights = outputs * inputs / s.tp
        # tp divides the side that is not the residual stream's. SwiGLU's casts take the place of its own results.
        stream, inner = (outputs, inputs) if name.endswith(_ROW_PARALLEL) else (inputs, outputs)
        cast = stream + (0 if is_swiglu_fused and "linear_fc" in name else inner / s.tp)
        moved = rows * cast * (_TRITON_CAST_BYTES if has_triton else _PLAIN_CAST_BYTES)
        moved += weights * (_GRADIENT_BYTES + _WEIGHT_CAST_BYTES / micro_batches)
        gained = 6 * rows * weights * (1 / _16_BIT_FLOPS - 1 / _FP8_FLOPS)
        saved += count * (gained - moved / _BANDWIDTH - _LAUNCH_SECONDS)
    return saved
