"""What a run tells its user: the terminal, `train.log`, the metrics files and `config.yaml`."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from pretrain_engine.config.keywords import Settings
from pretrain_engine.config.recipes import recipe_text
from pretrain_engine.runtime.files import replace_text
from pretrain_engine.training.metrics import MetricsFiles, Record
from pretrain_engine.training.wandb_log import WandbLog


class Report:
    """The report of every rank but the first: it says nothing."""

    def say(self, text: str) -> None: ...

    def record(self, record: Record) -> None: ...

    def advance(self, record: Record) -> None: ...

    def show(self, name: str, text: str, iteration: int) -> None:
        """In TensorBoard."""

    def flush(self) -> None: ...

    def sync(self) -> None:
        """Waits until the flushed records are on the disk. Any thread may call it."""


class _FirstRanksReport(Report):
    def __init__(
        self, settings: Settings, folder: Path, iteration: int, run_id: str, resumes: bool, stack: ExitStack
    ) -> None:
        self._settings = settings
        self._wandb = stack.enter_context(WandbLog(settings, run_id)) if settings.wandb_project else None
        self._log = stack.enter_context((folder / "train.log").open("a", encoding="utf-8", buffering=1))
        self._metrics = stack.enter_context(closing(MetricsFiles(folder, iteration, resumes=resumes)))
        self._console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)
        self._progress = Progress(
            MofNCompleteColumn(),
            BarColumn(),
            TextColumn("{task.description}", markup=False),
            TimeRemainingColumn(),
            TextColumn("left"),
            console=self._console,
            refresh_per_second=2,
            speed_estimate_period=600,
        )
        self._task = self._progress.add_task("", total=settings.train_iters, completed=iteration)
        stack.callback(lambda: self._progress.stop() if self._progress.live.is_started else None)

    def _write(self, text: str) -> None:
        self._log.write(f"{datetime.now():%Y-%m-%d %H:%M:%S}  {text}\n")

    def say(self, text: str) -> None:
        self._write(text)
        self._console.print(text)

    def record(self, record: Record) -> None:
        self._metrics.write(record)
        if self._wandb:
            self._wandb.write(record)
        if record["kind"] == "callback":
            return
        line = _goodput_line(record) if record["kind"] == "summary" else self._line(record)
        if record["kind"] == "train" and self._console.is_interactive:
            self._write(line)  # the progress display stands for these lines
        else:
            self.say(line)

    def advance(self, record: Record) -> None:
        if self._console.is_interactive:
            status = f"loss {record['loss']:.4f}  {record['tokens_per_second']:,.0f} tokens/s"
            self._progress.update(self._task, completed=record["iteration"], description=status)
            self._progress.start()

    def show(self, name: str, text: str, iteration: int) -> None:
        self._metrics.show(name, text, iteration)

    def flush(self) -> None:
        self._metrics.flush()

    def sync(self) -> None:
        self._metrics.sync()

    def _line(self, record: Record) -> str:
        parts = [f"step {record['iteration']}/{self._settings.train_iters}"]
        if record["kind"] == "rollout":
            return f"{parts[0]}  {_rollout_line(record)}"
        if record["kind"] != "train":
            return f"{parts[0]}  {scores_line(record)}"
        parts += [f"loss {record['loss']:.4f}", f"lr {record['lr']:.2e}"]
        if record.get("skipped"):
            parts.append("skipped")
        elif record["grad_norm"] is not None:
            parts.append(f"grad norm {record['grad_norm']:.3f}")
        if self._settings.log_throughput:
            parts += [
                f"{record['tokens_per_second']:,.0f} tokens/s",
                f"{record['tflops_per_device']:.3g} TFLOP/s a device",
            ]
            if record["mfu"] is not None:
                parts.append(f"MFU {record['mfu']:.1%}")
        return "  ".join(parts)


def scores_line(record: Record) -> str:
    kind, name = record["kind"], record["dataset"]
    parts = [kind if name == kind else f"{kind} {name}", f"loss {record['loss']:.4f}"]
    parts.append(f"perplexity {record['perplexity']:.2f}")
    if record["accuracy"] is not None:
        parts.append(f"accuracy {record['accuracy']:.1%}")
    return "  ".join([*parts, f"{record['tokens']:,} tokens"])


def _rollout_line(record: Record) -> str:
    parts = [
        f"rollout {record['rollout']}",
        f"reward {record['reward']:.4g}",
        f"length {record['response_length']:.1f}",
    ]
    parts += [f"{name} {record[f'{name}_share']:.0%}" for name in ("truncated", "clipped")]
    return "  ".join([*parts, *[f"skipped {record['skipped_prompts']} prompts"] * bool(record["skipped_prompts"])])


def _goodput_line(record: Record) -> str:
    names = {"start_up": "start-up", "lost": "lost work"}
    phases = {key.removesuffix("_seconds"): value for key, value in record.items() if key.endswith("_seconds")}
    times = ", ".join(f"{names.get(phase, phase)} {_duration(seconds)}" for phase, seconds in phases.items())
    return f"{'goodput':<12}{record['goodput']:.1%}: {times}"


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


@contextmanager
def reporting(
    settings: Settings, references: dict[str, Any], is_first_rank: bool, iteration: int, run_id: str, *, resumes: bool
) -> Iterator[Report]:
    if not is_first_rank:
        yield Report()
        return
    folder = Path(str(settings.tensorboard_dir))
    folder.mkdir(parents=True, exist_ok=True)
    replace_text(folder / "config.yaml", recipe_text(settings.as_keywords() | references))
    with ExitStack() as stack:
        yield _FirstRanksReport(settings, folder, iteration, run_id, resumes, stack)
