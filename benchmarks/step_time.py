"""Times whole training steps of the engine and its peers, interleaved: `python -m benchmarks.step_time`.

A step is data loading, every micro-batch, clipping, AdamW and logging. Run it on an otherwise idle machine.
"""

import argparse
import multiprocessing
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from statistics import median
from typing import Any
from unittest.mock import patch

import torch

from benchmarks import engine_runs
from benchmarks.turns import Contender, Turn
from pretrain_engine import PretrainEngine
from pretrain_engine.config.sizing import peak_tflops
from pretrain_engine.runtime.device import claimed_device

_FIELDS = (
    *("num_layers", "hidden_size", "ffn_hidden_size", "num_attention_heads", "num_query_groups"),
    *("vocab_size", "seq_length", "micro_batch_size", "global_batch_size", "num_experts"),
)
_FOR_A_GPU = {
    "llama-1b": (16, 2048, 8192, 32, 8, 128256, 4096, 1, 4),  # Llama 3.2 1B, with an output layer of its own
    "qwen-1.5b": (28, 1536, 8960, 12, 2, 151936, 1024, 8, 32),  # Qwen2.5-1.5B's sizes, as a Llama
    "llama-8b-part": (8, 4096, 14336, 32, 8, 128256, 4096, 1, 4),
    "large-moe": (8, 2048, 4096, 16, 4, 32000, 4096, 1, 4, 8),
}
SHAPES = {
    "tiny": (2, 64, 128, 4, 2, 512, 64, 2, 4),
    "small": (6, 384, 1024, 6, 2, 32000, 1024, 2, 4),
    "deep": (12, 256, 768, 4, 2, 2048, 2048, 1, 2),
    "moe": (4, 384, 768, 6, 2, 8192, 512, 4, 8, 8),
    "medium": (8, 1024, 3072, 16, 4, 32000, 2048, 4, 8),
    "wide": (8, 2048, 8192, 16, 4, 128256, 4096, 2, 8),  # gpu-check's: real widths and lengths, and few layers
    "latent-moe": (4, 384, 1024, 6, 6, 8192, 1024, 2, 4, 8),
    "delta-hybrid": (4, 384, 1024, 4, 2, 8192, 1024, 2, 4),
} | _FOR_A_GPU
# The shapes that are no Llama or Mixtral, which only transformers has among the peers.
_PARTS: dict[str, dict[str, Any]] = {
    "latent-moe": {  # DeepSeek-V3's kind
        "multi_latent_attention": True,
        "q_lora_rank": 192,
        "kv_lora_rank": 128,
        "qk_head_dim": 64,
        "qk_pos_emb_head_dim": 32,
        "v_head_dim": 64,
        "qk_layernorm": True,
        "layernorm_epsilon": 1e-6,
        "moe_layer_freq": [0, 1, 1, 1],
        "moe_ffn_hidden_size": 256,
        "moe_shared_expert_intermediate_size": 256,
        "moe_router_score_function": "sigmoid",
        "moe_router_enable_expert_bias": True,
    },
    "delta-hybrid": {  # Qwen3.5's kind
        "experimental_attention_variant": "gdn",
        "linear_attention_freq": 4,
        "linear_num_key_heads": 4,
        "linear_num_value_heads": 8,
        "linear_key_head_dim": 64,
        "linear_value_head_dim": 64,
        "kv_channels": 128,
        "rotary_percent": 0.25,
        "qk_layernorm": True,
        "attention_output_gate": True,
        "layernorm_zero_centered_gamma": True,
    },
}


@dataclass(frozen=True)
class ContenderSpec:
    module: str  # what it imports
    keywords: dict[str, Any] = field(default_factory=dict)  # on top of the shape's
    package: str | None = None  # without which it is left out
    needs_gpu: bool = False
    needs_cpu: bool = False

    def lacking(self) -> str | None:
        """What this machine lacks for it."""
        if self.needs_gpu and not torch.cuda.is_available():
            return "a GPU"
        if self.needs_cpu and torch.cuda.is_available():
            return "a CPU"
        if self.package and not find_spec(self.package):
            return self.package
        return None


_ENGINE = "pretrain_engine.training.run"
_STOCK = "benchmarks.stock_megatron"
_TRANSFORMERS = "benchmarks.plain_transformers"
_FP8 = {"te_fp8": True}
_TE = {"transformer_impl": "transformer_engine"}
_GRAPHED = {"cuda_graph_impl": "full_iteration", "cuda_graph_warmup_steps": 1, "manual_gc": True}
CONTENDERS = {  # gpu-check times them in this order
    "engine": ContenderSpec(_ENGINE),
    "engine compiled": ContenderSpec(_ENGINE, {"compile_kernels": True}, needs_cpu=True),  # a GPU's default
    "engine FP8": ContenderSpec(_ENGINE, _FP8, needs_gpu=True),
    "engine TE": ContenderSpec(_ENGINE, _TE, "transformer_engine", needs_gpu=True),
    "engine TE FP8": ContenderSpec(_ENGINE, _TE | _FP8, "transformer_engine", needs_gpu=True),
    "engine graphed": ContenderSpec(_ENGINE, _GRAPHED, needs_gpu=True),
    "engine TE FP8 graphed": ContenderSpec(_ENGINE, _TE | _FP8 | _GRAPHED, "transformer_engine", needs_gpu=True),
    "stock Megatron TE": ContenderSpec(_STOCK, _TE, "transformer_engine", needs_gpu=True),
    "stock Megatron": ContenderSpec(_STOCK),
    "transformers": ContenderSpec(_TRANSFORMERS),
    "transformers compiled": ContenderSpec(_TRANSFORMERS),
    "transformers Liger": ContenderSpec(_TRANSFORMERS, package="liger_kernel", needs_gpu=True),
    "litgpt compiled": ContenderSpec("benchmarks.plain_litgpt", package="litgpt"),
    "torchtitan": ContenderSpec("benchmarks.plain_torchtitan", package="torchtitan"),
    "torchtitan compiled": ContenderSpec("benchmarks.plain_torchtitan", package="torchtitan"),
}


def keywords_of(shape: str, steps: int) -> dict[str, Any]:
    keywords: dict[str, Any] = dict(zip(_FIELDS, SHAPES[shape], strict=False))
    if "num_experts" in keywords:
        keywords |= {"moe_router_topk": 2, "moe_token_dispatcher_type": "alltoall"}
        keywords["moe_router_load_balancing_type"] = "none"  # as in the peers
    keywords |= _PARTS.get(shape, {})
    return keywords | {
        "max_position_embeddings": keywords["seq_length"],
        "train_iters": steps,
        "lr_decay_iters": steps,
        "lr": 3e-4,
        "min_lr": 3e-5,
        "bf16": torch.cuda.is_available(),
        "transformer_impl": "local",
    }


def _train(contender: str, keywords: dict[str, Any], before_step: Callable[[], None]) -> None:
    def announced(step: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            before_step()
            return step(*args, **kwargs)

        return call

    multiprocessing.set_start_method(None, force=True)  # loader workers start as in a script, and are not spawned
    keywords = keywords | CONTENDERS[contender].keywords
    samples = engine_runs.random_samples(keywords)
    module = import_module(CONTENDERS[contender].module)
    if contender.startswith("engine"):
        from pretrain_engine.runtime.trainer import Trainer

        with patch.object(Trainer, "step", announced(Trainer.step)):
            # It waits within a step while a peer compiles, which can take a quarter of an hour.
            engine_runs.train(keywords | as_in_a_long_run() | {"watchdog_minutes": 600}, samples)
    elif contender.startswith("stock Megatron"):
        with patch.object(module.training, "train_step", announced(module.training.train_step)):
            module.train(keywords, samples)
    else:
        from benchmarks import plain_transformers

        model = module.Model(keywords) if contender.startswith(("litgpt", "torchtitan")) else module.new_model(keywords)
        if contender.endswith("Liger"):
            import_module("liger_kernel.transformers")._apply_liger_kernel_to_instance(model=model)
        compiled = contender.endswith("compiled")
        plain_transformers.train(model, keywords, samples, compiled=compiled, before_step=before_step)


def as_in_a_long_run() -> dict[str, Any]:
    """On a GPU that has a compiler, a long run compiles its kernels by itself."""
    with claimed_device() as card:
        return {"compile_kernels": True} if card.compiles else {}


def time_alone(name: str, shape: str, untimed: int, steps: int) -> Turn | None:
    """One turn of one contender, or None if it fails."""
    training = partial(_train, name, keywords_of(shape, untimed + steps + 1))  # a step ends where the next starts
    with closing(Contender(training, CONTENDERS[name].module, starts_anew=True)) as contender:
        return contender.take_turn(untimed, steps)


def _step_flops(shape: str) -> float:
    return PretrainEngine(**keywords_of(shape, 1), tokenizer_type="NullTokenizer").plan().flops


def mfu(shape: str, step_seconds: float) -> float | None:
    """Against the card's dense BF16 peak, where that is known."""
    peak = peak_tflops(torch.cuda.get_device_name()) if torch.cuda.is_available() else None
    return _step_flops(shape) / step_seconds / 1e12 / peak if peak else None


def speed_in_words(tokens_per_second: float, mfu: float | None) -> str:
    speed = f"{tokens_per_second:,.0f} tokens/s"
    return f"{speed}, MFU {mfu:.1%}" if mfu else speed


def gemm_rate() -> float:
    """The best FLOP/s of a large product, by any library that torch has here."""
    on_gpu = torch.cuda.is_available()
    size, dtype = (8192, torch.bfloat16) if on_gpu else (2048, torch.float32)
    a, b = torch.randn(2, size, size, dtype=dtype, device="cuda" if on_gpu else "cpu")
    products = [lambda: a @ b.T]
    if not on_gpu and hasattr(torch.ops.mkldnn, "_linear_pointwise"):
        products.append(lambda: torch.ops.mkldnn._linear_pointwise(a, b, None, "none", [], ""))
    seconds = []
    for product in products * 3:
        started = time.perf_counter()
        float(product()[0, 0])
        seconds.append(time.perf_counter() - started)
    return 2 * size**3 / min(seconds)


def _measure(shape: str, rounds: int, steps: int, names: list[str]) -> tuple[dict[str, list[Turn]], list[float]]:
    """Each round's turn of the contenders that did not fail, and its GEMM rate."""
    anew = shape in _FOR_A_GPU  # two such models would not fit at once
    # A run checks its CUDA graph in step 4, and a turn's first step takes the GPU's memory back.
    untimed = 4 if torch.cuda.is_available() else 2 * anew
    keywords = keywords_of(shape, untimed + steps + 1 if anew else 4 + rounds * (untimed + steps))
    turns: dict[str, list[Any]] = {name: [] for name in names}
    with ExitStack() as stack:

        def started(name: str) -> Contender:
            contender = Contender(partial(_train, name, keywords), CONTENDERS[name].module, starts_anew=anew)
            return stack.enter_context(closing(contender))

        contenders, rates = {}, []
        for name in names:
            contenders[name] = started(name)
            if not anew:  # one after another, since the engine times its GEMMs as it starts
                contenders[name].take_turn(1, 1)
        for number in range(rounds):
            for name in names[::-1] if number % 2 else names:
                turns[name].append(turn := contenders[name].take_turn(untimed, steps))
                print(
                    f"round {number + 1}, {name}: {f'{turn.step_seconds:.3f} s' if turn else 'failed'}", file=sys.stderr
                )
                if turn and turn.is_last:
                    contenders[name].close()
                    contenders[name] = started(name)
            rates.append(gemm_rate())
            torch.cuda.empty_cache()
    return {name: each for name, each in turns.items() if all(each)}, rates


def _ratio(ours: list[Turn], theirs: list[Turn]) -> float:
    return median(other.step_seconds / own.step_seconds for own, other in zip(ours, theirs, strict=True))


def _print_table(shape: str, names: list[str], turns: dict[str, list[Turn]]) -> None:
    keywords, on_gpu = keywords_of(shape, 1), torch.cuda.is_available()
    where = f"{torch.cuda.get_device_name()}, BF16" if on_gpu else f"{torch.get_num_threads()} CPU threads, FP32"
    print(f"\nShape {shape} on {where}, torch {torch.__version__}. Medians of the rounds; memory above the imports.")
    print(f"{'':<24}{'tokens/s':>10}{'range':>20}{'engine ahead':>14}{'peak memory':>14}")
    for name in names:
        if not (each := turns.get(name)):
            print(f"{name:<24}{'failed':>10}")
            continue
        speeds = [keywords["global_batch_size"] * keywords["seq_length"] / turn.step_seconds for turn in each]
        lead = f"{_ratio(turns['engine'], each):.2f}x" if name != "engine" and "engine" in turns else ""
        spread = f"{min(speeds):,.0f} to {max(speeds):,.0f}"
        print(f"{name:<24}{median(speeds):>10,.0f}{spread:>20}{lead:>14}{each[-1].peak_bytes / 2**30:>10.2f} GiB")


def _results(shape: str, turns: dict[str, list[Turn]], rates: list[float]) -> list[tuple[str, float, float | None]]:
    """What was measured, and its target. A negative target is an upper limit."""
    on_gpu, ours, is_small = torch.cuda.is_available(), turns["engine"], shape == "small"
    has_targets = shape in (_FOR_A_GPU if on_gpu else ("small", "deep", "moe", *_PARTS))
    flops = _step_flops(shape)
    share = median(flops / turn.step_seconds / rate for turn, rate in zip(ours, rates, strict=True))
    results = [(f"of the GEMM rate, {median(rates) / 1e9:,.0f} GFLOP/s", share, 0.85 if is_small else None)]
    of_the_peak = mfu(shape, median(turn.step_seconds for turn in ours))
    if of_the_peak:
        results.append(("of the card's peak", of_the_peak, 0.5))
    if leads := [_ratio(ours, each) for name, each in turns.items() if not name.startswith("engine")]:
        results.append(("times the fastest peer", min(leads), 1.15 if on_gpu or shape in _PARTS else 1.25))
    compiled = turns.get("engine compiled")
    if compiled and leads:
        lead = min(_ratio(compiled, each) for name, each in turns.items() if not name.startswith("engine"))
        results.append(("times the fastest peer, with compile_kernels=True", lead, None if shape in _PARTS else 1.25))
    if stock := turns.get("stock Megatron"):
        results.append(("times stock Megatron", _ratio(ours, stock), 1.5 if on_gpu else 1.8 if is_small else None))
    if plain := turns.get("transformers"):
        limit = 0.6 if on_gpu else 0.7
        if shape in _PARTS:
            limit = 1.0
        results.append(("of transformers' memory", ours[-1].peak_bytes / plain[-1].peak_bytes, -limit))
    if fp8 := turns.get("engine FP8"):
        results.append(("times as fast in FP8", _ratio(fp8, ours), 1.25 if shape == "llama-8b-part" else None))
    return [(name, value, target if has_targets else None) for name, value, target in results]


def main() -> int:
    on_gpu = torch.cuda.is_available()
    available = [name for name, spec in CONTENDERS.items() if not spec.lacking()]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="llama-1b" if on_gpu else "small")
    parser.add_argument("--rounds", type=int, default=3 if on_gpu else 7)
    parser.add_argument("--steps", type=int, default=5 if on_gpu else 1, help="timed steps in a contender's turn")
    parser.add_argument("--only", nargs="+", choices=available, default=available)
    args = parser.parse_args()
    if min(args.rounds, args.steps) < 1:
        parser.error("--rounds and --steps must be 1 or more")
    names = list(dict.fromkeys(args.only))
    if args.shape in _PARTS:
        names = [name for name in names if name.startswith(("engine", "transformers")) and "graphed" not in name]
    if "num_experts" in keywords_of(args.shape, 1):  # which its Llama lacks
        names = [name for name in names if not name.startswith("torchtitan")]
    turns, rates = _measure(args.shape, args.rounds, args.steps, names)
    _print_table(args.shape, names, turns)
    has_failed = len(turns) < len(names)
    for name, value, target in _results(args.shape, turns, rates) if "engine" in turns else ():
        is_met = target is None or (value >= target if target > 0 else value <= -target)
        print(
            f"{value:.2f} {name}"
            + (f": the target of {abs(target)} is {'met' if is_met else 'MISSED'}" if target else "")
        )
        has_failed |= not is_met
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
