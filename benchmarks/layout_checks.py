"""Each kind of parallelism on two GPUs, against the same training on one. A rehearsal runs two ranks over gloo."""

import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor, as_completed
from functools import cache, partial
from statistics import median
from typing import Any

import torch

from benchmarks import engine_runs
from benchmarks.check_results import Check, Finding
from benchmarks.device_checks import BF16, MOE, SAMPLES, TE, Steps, loss_gap, reference_run, require_for
from benchmarks.forked_ranks import free_port, rank_variables
from benchmarks.kernel_checks import Skipped, device
from pretrain_engine import PretrainEngine

_RANKS = 2
_LOSS_LIMIT = 3e-3
_GRAD_NORM_LIMIT = 2e-2
_OVERLAPPED_EP = {"ep": 2, "overlap_moe_expert_parallel_comm": True}


def _become_rank(variables: dict[str, str]) -> None:
    os.environ.update(variables)
    multiprocessing.set_start_method(None, force=True)  # loader workers start as in a script


@cache
def ranks() -> list[ProcessPoolExecutor]:
    """They serve every check, until the worker ends. Spawned, since CUDA does not survive a fork."""
    context = multiprocessing.get_context("spawn")
    port = free_port()
    return [
        ProcessPoolExecutor(1, context, initializer=_become_rank, initargs=(rank_variables(rank, _RANKS, port),))
        for rank in range(_RANKS)
    ]


def _train_as_a_rank(keywords: dict[str, Any], logs: str) -> None:
    fixed: dict[str, Any] = {
        "tokenizer_type": "NullTokenizer",
        "dataloader_type": "single",
        "tensorboard_dir": logs,
        "distributed_timeout_minutes": 2,  # so that a deadlock fails its check, and does not use up the part's time
    }
    PretrainEngine(lambda _: (SAMPLES, None, None), **fixed | keywords).run()


def _train_on_ranks(keywords: dict[str, Any]) -> Steps:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as logs:
        runs = [rank.submit(_train_as_a_rank, keywords, logs) for rank in ranks()]
        for run in as_completed(runs):
            run.result()  # raises the first error at once, since the other rank may wait for ever
        return engine_runs.records(logs)


def _speed(steps: Steps) -> float:
    return float(median(step["tokens_per_second"] for step in steps[len(steps) // 2 :]))


def trains_as_one_process(keywords: dict[str, Any], layout: dict[str, Any]) -> Finding:
    if device() == "cuda" and torch.cuda.device_count() < _RANKS:
        raise Skipped("needs two GPUs")
    require_for(keywords)
    alone = reference_run(keywords)
    torch.cuda.empty_cache()  # rank 0 shares this process's GPU
    together = _train_on_ranks(keywords | layout)
    figures = {
        "loss_gap": loss_gap(together, alone),
        # Adam hides a gradient that is summed where it should be averaged, and the norm does not.
        "grad_norm_gap": abs(together[0]["grad_norm"] / alone[0]["grad_norm"] - 1),
        "speed_over_one": _speed(together) / _speed(alone),
    }
    problems = []
    if not figures["loss_gap"] <= _LOSS_LIMIT:
        problems.append(f"the losses differ by more than {_LOSS_LIMIT:.0e}")
    if not figures["grad_norm_gap"] <= _GRAD_NORM_LIMIT:
        problems.append(f"the first gradient's norms differ by more than {_GRAD_NORM_LIMIT:.0e}")
    summary = "loss gap {loss_gap:.1e}, gradient norm gap {grad_norm_gap:.1e}, {speed_over_one:.2f}x the speed of one"
    return Finding(summary.format(**figures), figures, problems)


CHECKS: dict[str, Check] = {
    "layout: dp=2": partial(trains_as_one_process, BF16, {}),
    "layout: tp=2": partial(trains_as_one_process, BF16, {"tp": 2}),
    "layout: pp=2": partial(trains_as_one_process, BF16, {"pp": 2}),
    "layout: cp=2": partial(trains_as_one_process, BF16, {"cp": 2}),
    "layout: ep=2": partial(trains_as_one_process, BF16 | MOE, {"ep": 2}),
    "layout: dp=2 with TE": partial(trains_as_one_process, TE, {}),
    "layout: tp=2 with TE": partial(trains_as_one_process, TE, {"tp": 2}),
    "layout: pp=2 with TE": partial(trains_as_one_process, TE, {"pp": 2}),
    "layout: cp=2 with TE": partial(trains_as_one_process, TE, {"cp": 2}),
    "layout: ep=2 with TE": partial(trains_as_one_process, TE | MOE, {"ep": 2}),
    "layout: ep=2, overlapped": partial(trains_as_one_process, BF16 | MOE, _OVERLAPPED_EP),
    "layout: ep=2 with TE, overlapped": partial(
        trains_as_one_process, TE | MOE, _OVERLAPPED_EP | {"delay_wgrad_compute": True}
    ),
    "layout: tp=2 with TE, overlapped": partial(trains_as_one_process, TE, {"tp": 2, "tp_comm_overlap": True}),
}
