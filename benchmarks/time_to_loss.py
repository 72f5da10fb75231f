"""Tokens and time to a validation loss, for each optimizer and schedule: `python -m benchmarks.time_to_loss`.

Each is tried at several rates on the demo's text. The loss to reach is the best that AdamW ends at, with a
cosine or a WSD decay. Times come from each optimizer's steps taken in turns, since the runs themselves lie apart.
"""

import io
import tempfile
from contextlib import redirect_stdout
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.engine_runs import records
from benchmarks.precision import MODEL, STEPS, make_data
from pretrain_engine import PretrainEngine

_RATES = {"adam": (2e-3, 4e-3, 8e-3), "muon": (4e-3, 8e-3, 1.6e-2)}
_SHORTER = (0.75, 0.6, 0.5, 0.4)  # of the steps: a run that is planned that short decays sooner too
_WSD: dict[str, Any] = {"lr_decay_style": "WSD", "lr_wsd_decay_style": "linear"}


def _train(data: dict[str, Any], optimizer: str, lr: float, steps: int, **more: Any) -> Path:
    schedule: dict[str, Any] = {
        "lr": lr,
        "min_lr": lr / 10,
        "train_iters": steps,
        "lr_decay_iters": steps,
        "adam_beta2": 0.95,
    }
    logs = Path(tempfile.mkdtemp(dir=data["data_path"].parent))
    with redirect_stdout(io.StringIO()):
        PretrainEngine(**MODEL | data | schedule | more, optimizer=optimizer, tensorboard_dir=logs).run()
    return logs


def _loss(data: dict[str, Any], optimizer: str, lr: float, steps: int = STEPS, **more: Any) -> float:
    loss: float = records(_train(data, optimizer, lr, steps, **more), "valid")[-1]["loss"]
    print(f"{optimizer:<6}{more.get('lr_decay_style', 'cosine'):<8}lr {lr:<8g}{steps:>5} steps  {loss:.4f}", flush=True)
    return loss


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        data = make_data(Path(folder))
        best = {name: min((_loss(data, name, lr), lr) for lr in rates) for name, rates in _RATES.items()}
        goal = min(best["adam"][0], _loss(data, "adam", best["adam"][1], **_WSD))
        needed = STEPS if best["muon"][0] <= goal else None
        for steps in (round(STEPS * share) for share in _SHORTER if needed):
            if _loss(data, "muon", best["muon"][1], steps) > goal:
                break
            needed = steps

        def pace(optimizer: str) -> float:
            steps = records(_train(data, optimizer, 1e-3, 20, lr_warmup_iters=0, eval_iters=0))
            return float(median(step["step_seconds"] for step in steps))

        rounds = [(pace("adam"), pace("muon")) for _ in range(5)]
    step, cost = median(adam for adam, _ in rounds), median(muon / adam for adam, muon in rounds)
    tokens = MODEL["global_batch_size"] * MODEL["seq_length"]
    print(f"\nAdamW reaches {goal:.4f} with {STEPS * tokens:,} tokens in {STEPS * step:.1f} s.")
    if needed:
        print(f"Muon needs {needed * tokens:,} tokens and {needed * step * cost:.1f} s. Its step takes {cost:.2f}x.")
    else:
        print("Muon does not reach it.")


if __name__ == "__main__":
    main()
