"""Times whole training steps of the engine and its peers, interleaved: `python -m benchmarks.step_time`.

A step is data loading, every micro-batch, clipping, AdamW and logging. Run it on an otherwise idle machine.
"""

import argparse
import sys
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from statistics import median
from typing import Any
from unittest.mock import patch

import torch

from benchmarks import engine_runs
from benchmarks.turns import Contender

TARGET = 1.15  # the engine against the fastest peer, on the small shape on a CPU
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


def _train(contender: str, keywords: dict[str, Any], before_step: Callable[[], None]) -> None:
    def announced(step: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            before_step()
            return step(*args, **kwargs)

        return call

    samples = engine_runs.random_samples(keywords)
    if contender == "engine":
        from pretrain_engine.runtime.trainer import Trainer

        with patch.object(Trainer, "step", announced(Trainer.step)):
            engine_runs.train(keywords, samples)
    elif contender == "stock Megatron":
        from benchmarks import stock_megatron

        with patch.object(stock_megatron.training, "train_step", announced(stock_megatron.training.train_step)):
            stock_megatron.train(keywords, samples)
    else:
        from benchmarks import plain_transformers

        model = plain_transformers.new_model(keywords)
        compiled = contender.endswith("compiled")
        plain_transformers.train(model, keywords, samples, compiled=compiled, before_step=before_step)


def compare(shape: str, rounds: int, steps: int, names: list[str]) -> dict[str, float] | None:
    """Prints the table. Returns the engine's speed over each peer's, or None if a contender failed."""
    on_gpu = torch.cuda.is_available()
    untimed = int(on_gpu)  # a turn's first step takes the GPU's memory back
    keywords = keywords_of(shape, 3 + rounds * (untimed + steps))
    turns: dict[str, list[Any]] = {name: [] for name in names}
    with ExitStack() as stack:
        contenders = {name: stack.enter_context(closing(Contender(partial(_train, name, keywords)))) for name in names}
        for name, contender in contenders.items():
            print(f"warming up {name}", file=sys.stderr)
            contender.take_turn(1, 1)
        for number in range(rounds):
            print(f"round {number + 1} of {rounds}", file=sys.stderr)
            for name in names[::-1] if number % 2 else names:
                turns[name].append(contenders[name].take_turn(untimed, steps))

    where = f"{torch.cuda.get_device_name()}, BF16" if on_gpu else f"{torch.get_num_threads()} CPU threads, FP32"
    print(f"\nShape {shape} on {where}, torch {torch.__version__}. Medians of {rounds} rounds.")
    print(f"{'':<24}{'tokens/s':>10}{'range':>20}{'engine ahead':>14}{'peak memory':>14}")
    tokens = keywords["global_batch_size"] * keywords["seq_length"]
    speeds = {name: [tokens / turn.step_seconds for turn in each] for name, each in turns.items() if all(each)}
    leads = {}
    for name in names:
        if not (each := speeds.get(name)):
            print(f"{name:<24}{'failed':>10}")
            continue
        if name != "engine" and "engine" in speeds:
            leads[name] = median(ours / theirs for ours, theirs in zip(speeds["engine"], each, strict=True))
        spread, lead = f"{min(each):,.0f} to {max(each):,.0f}", f"{leads[name]:.2f}x" if name in leads else ""
        print(f"{name:<24}{median(each):>10,.0f}{spread:>20}{lead:>14}{turns[name][-1].peak_bytes / 2**30:>10.2f} GiB")
    return leads if len(speeds) == len(names) else None


def main() -> int:
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="small")
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--steps", type=int, default=5 if on_gpu else 1, help="timed steps in a contender's turn")
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    args = parser.parse_args()
    if min(args.rounds, args.steps) < 1:
        parser.error("--rounds and --steps must be 1 or more")
    leads = compare(args.shape, args.rounds, args.steps, list(dict.fromkeys(args.only)))
    if not leads or args.shape != "small" or on_gpu:
        return int(leads is None)
    lead = min(leads.values())
    verdict = "met" if lead >= TARGET else "MISSED"
    print(f"\nThe engine runs at {lead:.2f}x the fastest peer. The target of {TARGET}x is {verdict}.")
    return int(lead < TARGET)


if __name__ == "__main__":
    sys.exit(main())
