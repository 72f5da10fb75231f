"""A run's records, as `metrics.jsonl` and as TensorBoard events."""

import json
import math
from itertools import count
from pathlib import Path
from typing import Any

from torch.utils.tensorboard import SummaryWriter

from pretrain_engine.runtime.files import replace_text

type Record = dict[str, Any]


class MetricsFiles:
    """Continues the files from `iteration`. Records of later steps, lost with a killed run, are dropped."""

    def __init__(self, folder: Path, iteration: int) -> None:
        path = folder / "metrics.jsonl"
        if path.exists() and iteration == 0:  # another run's, which stay readable under another name
            path.rename(next(kept for n in count(1) if not (kept := folder / f"metrics.{n}.jsonl").exists()))
        elif path.exists():
            lines = path.read_text(encoding="utf-8", errors="replace").splitlines()
            replace_text(path, "".join(f"{line}\n" for line in lines if _iteration_of(line) <= iteration))
        self._lines = path.open("a", encoding="utf-8", buffering=1)
        self._events = SummaryWriter(str(folder), purge_step=iteration + 1, flush_secs=10)

    def write(self, record: Record) -> None:
        self._lines.write(json.dumps({key: _for_json(value) for key, value in record.items()}) + "\n")
        kind, name = record["kind"], record.get("dataset", record["kind"])
        section = kind if name == kind else f"{kind}/{name}"
        for key, value in record.items():
            if key != "iteration" and isinstance(value, int | float):
                self._events.add_scalar(f"{section}/{key}", value, record["iteration"])

    def flush(self) -> None:
        self._events.flush()

    def close(self) -> None:
        self._lines.close()
        self._events.close()


def _iteration_of(line: str) -> float:
    try:
        return int(json.loads(line)["iteration"])
    except (ValueError, KeyError, TypeError):
        return math.inf  # a line that a kill cut short


def _for_json(value: Any) -> Any:
    return None if isinstance(value, float) and not math.isfinite(value) else value
