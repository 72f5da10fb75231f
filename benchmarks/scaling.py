"""Two processes with a core each, against one process with one core: `python -m benchmarks.scaling`."""

import argparse
import os
import sys
import tempfile
from pathlib import Path
from statistics import median
from typing import Any

import torch

from benchmarks import engine_runs, step_time
from benchmarks.forked_ranks import Job
from pretrain_engine import PretrainEngine

TARGET, _STEPS = 1.8, 4


def _on_one_core(shape: str, logs: str) -> None:
    os.environ |= {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[int(os.environ["RANK"])]])
    torch.set_num_threads(1)
    keywords: dict[str, Any] = step_time.keywords_of(shape, _STEPS) | {"tokenizer_type": "NullTokenizer", "bf16": False}
    samples = engine_runs.random_samples(keywords)
    PretrainEngine(lambda _: (samples, None, None), **keywords, tensorboard_dir=logs).run()


def _step_seconds(processes: int, shape: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        with Job(processes, Path(folder), _on_one_core, shape, folder) as job:
            if any(status != 0 for status in job.wait(3600)):
                sys.exit(job.outputs[0].read_text())
        return float(median(step["step_seconds"] for step in engine_runs.records(folder)[1:]))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=step_time.SHAPES, default="small")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    rounds = [(_step_seconds(1, args.shape), _step_seconds(2, args.shape)) for _ in range(args.rounds)]
    gains = [one / two for one, two in rounds]
    one, two = map(median, zip(*rounds, strict=True))
    print(f"A step takes {one:.2f} s on one, and {two:.2f} s on two.")
    print(f"That is {median(gains):.2f}x ({min(gains):.2f} to {max(gains):.2f}). The target is {TARGET}x.")
    return int(median(gains) < TARGET)


if __name__ == "__main__":
    sys.exit(main())
