"""Times whole training steps of the engine and its peers, interleaved: `python -m benchmarks.step_time`.

A step is data loading, every micro-batch, clipping and AdamW. Each contender runs in a process of its
own in each round, so that peak memory is its own. Run it on an otherwise idle machine.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median
from typing import Any

import torch

TARGET = 1.15  # the engine against the fastest peer, on the small shape on a CPU
WARM_UP_STEPS = 2
CONTENDERS = ("engine", "stock Megatron", "transformers", "transformers compiled")

_FIELDS = (
    *("num_layers", "hidden_size", "ffn_hidden_size", "num_attention_heads", "num_query_groups"),
    *("vocab_size", "seq_length", "micro_batch_size", "global_batch_size"),
)
SHAPES = {
    "tiny": (2, 64, 128, 4, 2, 512, 64, 2, 4),
    "small": (6, 384, 1024, 6, 2, 32000, 1024, 2, 4),
    "medium": (8, 1024, 3072, 16, 4, 32000, 2048, 4, 8),
}


def keywords_of(shape: str, steps: int) -> dict[str, Any]:
    keywords: dict[str, Any] = dict(zip(_FIELDS, SHAPES[shape], strict=True))
    return keywords | {
        "max_position_embeddings": keywords["seq_length"],
        "train_iters": steps,
        "lr_decay_iters": steps,
        "lr": 3e-4,
        "min_lr": 3e-5,
        "bf16": torch.cuda.is_available(),
        "transformer_impl": "local",
    }


def _measure_here(contender: str, shape: str, steps: int) -> dict[str, float]:
    from benchmarks import engine_runs

    keywords = keywords_of(shape, WARM_UP_STEPS + steps)
    samples = engine_runs.random_samples(keywords)
    if contender == "engine":
        measured = engine_runs.train(keywords, samples)
    elif contender == "stock Megatron":
        from benchmarks import stock_megatron

        measured = stock_megatron.train(keywords, samples)
    else:
        from benchmarks import plain_transformers

        model = plain_transformers.new_model(keywords)
        measured = plain_transformers.train(model, keywords, samples, compiled=contender.endswith("compiled"))
    seconds = median(step["step_seconds"] for step in measured[WARM_UP_STEPS:])
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return {
        "tokens_per_second": keywords["global_batch_size"] * keywords["seq_length"] / seconds,
        "peak_bytes": torch.cuda.max_memory_allocated() if torch.cuda.is_available() else resident,
    }


def _measure(contender: str, shape: str, steps: int) -> dict[str, float] | None:
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result.json")
        options = ["--shape", shape, "--steps", str(steps), "--only", contender, "--child", str(result)]
        child = subprocess.run([sys.executable, "-m", "benchmarks.step_time", *options], capture_output=True, text=True)
        if child.returncode:
            print(f"{contender} failed:\n{child.stderr[-2000:]}", file=sys.stderr)
            return None
        measured: dict[str, float] = json.loads(result.read_text())
        return measured


def compare(shape: str, rounds: int, steps: int, contenders: list[str]) -> float | None:
    """Prints the table. Returns the engine's speed over the fastest peer's, or None if a run failed."""
    runs: dict[str, list[Any]] = {contender: [] for contender in contenders}
    for number in range(rounds):
        first = number % len(contenders)  # no contender always has the same place in a round
        for contender in contenders[first:] + contenders[:first]:
            print(f"round {number + 1} of {rounds}: {contender}", file=sys.stderr)
            runs[contender].append(_measure(contender, shape, steps))
    speeds = {name: [run["tokens_per_second"] for run in each] for name, each in runs.items() if all(each)}

    has_gpu = torch.cuda.is_available()
    where = f"{torch.cuda.get_device_name()}, BF16" if has_gpu else f"CPU, {torch.get_num_threads()} threads, FP32"
    print(f"\nShape {shape} on {where}, torch {torch.__version__}. Medians of {rounds} rounds of {steps} steps.")
    print(f"{'':<24}{'tokens/s':>10}{'range':>20}{'engine ahead':>14}{'peak memory':>14}")
    leads = {}
    for name, each in speeds.items():
        if name != "engine" and "engine" in speeds:
            leads[name] = median(ours / theirs for ours, theirs in zip(speeds["engine"], each, strict=True))
        lead = f"{leads[name]:.2f}x" if name in leads else ""
        memory = median(run["peak_bytes"] for run in runs[name]) / 2**30
        spread = f"{min(each):,.0f} to {max(each):,.0f}"
        print(f"{name:<24}{median(each):>10,.0f}{spread:>20}{lead:>14}{memory:>10.2f} GiB")
    return min(leads.values()) if leads and len(speeds) == len(runs) else None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="small")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=4, help="timed steps a round, after two of warm-up")
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--child", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        args.child.write_text(json.dumps(_measure_here(args.only[0], args.shape, args.steps)))
        return 0
    lead = compare(args.shape, args.rounds, args.steps, args.only)
    if lead is None:
        return int(len(args.only) > 1)
    if args.shape != "small" or torch.cuda.is_available():
        return 0
    verdict = "met" if lead >= TARGET else "MISSED"
    print(f"\nThe engine runs at {lead:.2f}x the fastest peer. The target of {TARGET}x is {verdict}.")
    return int(lead < TARGET)


if __name__ == "__main__":
    sys.exit(main())
