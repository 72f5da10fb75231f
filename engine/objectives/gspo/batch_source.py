"""Feeds the loop with rollouts: draws prompts, has them answered and rewarded, and hands out the steps' batches."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron.core import parallel_state

from pretrain_engine.checkpoints import compatibility
from pretrain_engine.config.errors import ConfigError, Problem, collect_into
from pretrain_engine.data.loader import Replica, seeded
from pretrain_engine.data.order import keyed_number
from pretrain_engine.hf.conversion import in_their_terms
from pretrain_engine.hf.families import family_for
from pretrain_engine.kernels.head import LossHead
from pretrain_engine.models.keywords import of_the_model
from pretrain_engine.objectives.gspo import rollout as stored
from pretrain_engine.objectives.gspo.colocated import Colocated
from pretrain_engine.objectives.gspo.generation import Generated, Generator, Request
from pretrain_engine.objectives.gspo.keywords import RolloutSettings
from pretrain_engine.objectives.gspo.loss import CLIPPED, MicroBatch, Response
from pretrain_engine.objectives.gspo.policy import Policy
from pretrain_engine.objectives.gspo.prompts import Prompt, Prompts, Row, rows_of_file
from pretrain_engine.objectives.gspo.rewards import Rewards, Sample, advantages
from pretrain_engine.objectives.gspo.rollout import Rollout
from pretrain_engine.objectives.gspo.sglang import FREE_AFTER_A_PROMPT, Sglang
from pretrain_engine.runtime.chunks import Batches
from pretrain_engine.runtime.device import Device
from pretrain_engine.runtime.ranks import Ranks
from pretrain_engine.runtime.trainer import Step, Trainer
from pretrain_engine.training.architecture import Architecture
from pretrain_engine.training.batch_source import BatchSource, on_the_first_rank
from pretrain_engine.training.metrics import Record
from pretrain_engine.training.position import Position
from pretrain_engine.training.preflight import PreflightResult
from pretrain_engine.training.report import Report

_SHOWN = 4
_SHOWN_CHARACTERS = 2000
_NAMED = 8
_NO_GENERATOR = "Rollouts come from transformers or SGLang, and neither can run this model."


@dataclass(frozen=True)
class Task:
    """What the user gave beside the class's keywords."""

    prompts: str | list[Row]  # a file, or its rows
    reward_fn: Callable[[Sample], Any]
    settings: RolloutSettings


class Rollouts(BatchSource):
    """Only the first rank reads the prompts and calls the reward function. Every rank holds the whole rollout."""

    is_slow = True

    def __init__(self, task: Task, checked: PreflightResult, device: Device, ranks: Ranks) -> None:
        s = self._settings = checked.settings
        assert checked.tokenizer
        self._task = task
        self._ranks = ranks
        self._tokenizer = checked.tokenizer
        self._replica = Replica(
            parallel_state.get_data_parallel_rank(), parallel_state.get_data_parallel_world_size(), s.micro_batch_size
        )
        # Few distinct lengths, since a GPU's attention is built for each.
        self._multiple = math.lcm(2 * s.cp * s.tp, 128 if device.is_gpu else 8)
        self._rewards = Rewards(task.reward_fn)
        self._measured: list[Any] = []
        self._generator: Generator | None = None
        self._rollout: Rollout | None = None
        self._cursor = 0
        self._count = 0
        self._has_skipped = False
        self._has_idled = False
        self._stepping: list[Response] = []
        self._first_sample = 0
        with ranks.checked_together() as problems:
            if ranks.is_first:
                with collect_into(problems):
                    self._open_prompts(checked)
            if not s.own_model:
                try:
                    family_for(in_their_terms(of_the_model(s.as_keywords())) | {"vocab_size": 1})
                except ConfigError as error:
                    problems.append(Problem(f"{_NO_GENERATOR} {error}"))
        self._source = ranks.from_rank(0, self._described() if ranks.is_first else {})
        with ranks.checked_together() as problems:
            problems += self._continue(checked)

    def _open_prompts(self, checked: PreflightResult) -> None:
        s = self._settings
        given = self._task.prompts
        self._prompts = Prompts(
            rows_of_file(given) if isinstance(given, str) else given,
            self._tokenizer.backend,
            s.seed,
            self._longest_prompt,
            # `prepare` adds no start token, so a model that was trained here alone has seen none.
            adds_special_tokens=bool(checked.inherited.provenance),
        )
        self._prompts.draw(0, 1)

    @property
    def _longest_prompt(self) -> int:
        s = self._settings
        r = self._task.settings
        room = s.seq_length - r.rollout_max_response_len
        if r.urls:
            return min(room, s.max_position_embeddings - FREE_AFTER_A_PROMPT)
        return room

    def _described(self) -> dict[str, Any]:
        name = "the list of prompts"
        if isinstance(self._task.prompts, str):
            name = self._task.prompts
        return {"name": name, "key": self._prompts.key, "rows": self._prompts.count}

    def _continue(self, checked: PreflightResult) -> Iterator[Problem]:
        s = self._settings
        start = checked.source
        saved = start.continued if start else None
        if not start or not saved:
            return
        if "rollouts" not in saved.data:
            yield Problem(
                f"{start.folder} is from pretraining.", "Give it as pretrained_checkpoint, and `save` another folder."
            )
            return
        yield from compatibility.data_problems(start, s, self.position_after(0))
        self._count = saved.data["rollouts"]
        (source,) = saved.data["sources"]
        self._cursor = source["cursor"] if source["key"] == self._source["key"] else 0
        before = saved.data["steps_a_rollout"]
        now = self._steps_a_rollout
        if before != now:
            yield Problem(
                f"A rollout gave {before} optimizer steps in {start.folder}, and would now give {now}.",
                "Keep rollout_batch_size * n_samples_per_prompt / global_batch_size, or give it as "
                "pretrained_checkpoint.",
            )
        file = start.folder / stored.FILE
        if file.exists():
            self._rollout = Rollout.from_bytes(file.read_bytes())
            if any(saved.keywords[name] != getattr(s, name) for name in ("global_batch_size", "seq_length")):
                yield Problem(
                    f"{start.folder} was saved within a rollout, so global_batch_size and seq_length must stay.",
                    f"Change them back, and stop at the rollout's end with exit_interval={before}.",
                    keywords=["global_batch_size", "seq_length"],
                )

    @property
    def _steps_a_rollout(self) -> int:
        return self._task.settings.responses // self._settings.global_batch_size

    def begin(self, at: Position, trainer: Trainer, architecture: Architecture, report: Report) -> None:
        s = self._settings
        r = self._task.settings
        self._trainer = trainer
        self._report = report
        heads = [module for model in trainer.models for module in model.modules() if isinstance(module, LossHead)]
        with self._ranks.checked_together() as problems:
            if not self._ranks.any_has([bool(heads)])[0]:
                problems.append(Problem("GSPO needs the output layer of a stock GPTModel.", "Remove model_provider."))
        for head in heads:
            head.temperature = r.rollout_temperature
        if "moe_router_bias_update_rate" not in s.explicit:  # a changed route moves a ratio by far more than eps_clip
            trainer.config.moe_router_bias_update_rate = 0.0
        policy = Policy(trainer, architecture, s, self._tokenizer, self._ranks)
        self._end_ids = policy.end_ids
        if r.urls:
            self._generator = Sglang(policy, r, Path(str(s.save)), self._ranks, report.log)
        else:
            self._generator = Colocated(policy, r, self._ranks)

    def next_step(self, at: Position, raise_if_stop_requested: Callable[[], None]) -> tuple[Batches, int]:
        if not self._rollout or self._rollout.is_used_up:
            self._roll_out(at.iteration, raise_if_stop_requested)
        assert self._rollout
        first = self._rollout.trained
        size = self._settings.global_batch_size
        self._stepping = self._rollout.responses[first : first + size]
        self._first_sample = at.samples
        return self._batches(self._stepping)

    def _roll_out(self, iteration: int, raise_if_stop_requested: Callable[[], None]) -> None:
        """Changes nothing unless it succeeds."""
        s = self._settings
        r = self._task.settings
        ranks = self._ranks
        started = time.perf_counter()
        assert self._generator
        prompts: list[Prompt] = []  # on the first rank

        def draw() -> tuple[list[tuple[str, list[int]]], int]:
            drawn, skipped = self._prompts.draw(self._cursor, r.rollout_batch_size)
            prompts.extend(prompt for prompt in drawn for _ in range(r.n_samples_per_prompt))
            self._warn_of(skipped)
            return [(prompt.row.place, prompt.ids) for prompt in prompts], len(skipped)

        asked, skipped = on_the_first_rank(ranks, draw)
        seed = keyed_number(s.seed, "rollout", self._count)
        requests = [Request(ids, keyed_number(seed, number) % 2**63) for number, (_, ids) in enumerate(asked)]
        generated = self._generator.generate(requests, iteration, raise_if_stop_requested)
        with seeded(seed):  # so that a reward which draws random numbers resumes exactly
            rewards = on_the_first_rank(
                ranks, lambda: self._rewarded(prompts, generated, iteration, raise_if_stop_requested)
            )
        size = r.n_samples_per_prompt
        gains = [each for start in range(0, len(rewards), size) for each in advantages(rewards[start : start + size])]
        responses = [Response(*asked[n], generated[n], rewards[n], gains[n]) for n in range(len(asked))]
        if not any(gains) and not self._has_idled:
            self._has_idled = True
            self._report.log(
                f"Warning: in rollout {self._count + 1}, all responses to a prompt got the same reward, so it teaches "
                "nothing. If that lasts, use a reward that tells them apart, or other prompts."
            )
        self._rollout = Rollout(responses, size, skipped)
        # The first step measures its own responses, since it has the same weights.
        for first in range(s.global_batch_size, len(responses), s.global_batch_size):
            batches, length = self._batches(responses[first : first + s.global_batch_size])
            self._trainer.evaluate(
                self._trainer.forward, batches, s.global_batch_size // self._replica.round_size, length
            )
        self._share_measurements()
        self._cursor = self._cursor + r.rollout_batch_size + skipped
        self._count = self._count + 1
        self._rollout.seconds = time.perf_counter() - started

    def _warn_of(self, skipped: list[Prompt]) -> None:
        if skipped and not self._has_skipped:
            self._has_skipped = True
            self._report.log(
                f"Warning: {skipped[0].row.place} is skipped: it has {len(skipped[0].ids):,} tokens, and seq_length "
                f"and rollout_max_response_len leave room for {self._longest_prompt:,}. "
                "Each rollout's skipped_prompts counts such rows."
            )

    def _rewarded(
        self,
        prompts: list[Prompt],
        generated: list[Generated],
        iteration: int,
        raise_if_stop_requested: Callable[[], None],
    ) -> list[float]:
        def sample(prompt: Prompt, each: Generated) -> Sample:
            ids = each.ids[:-1] if each.ids[-1] in self._end_ids else each.ids
            row = prompt.row.content
            text = self._tokenizer.backend.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
            return Sample(prompt.text, text, row.get("label"), row, each.truncated, each.weights_version)

        samples = list(map(sample, prompts, generated))
        rewards = self._rewards.of(samples, [prompt.row.place for prompt in prompts], raise_if_stop_requested)
        shown = list(zip(samples, rewards, strict=True))[:: self._task.settings.n_samples_per_prompt][:_SHOWN]
        texts = (
            f"reward: {reward:g}\nlabel: {_short(str(each.label))}\nprompt: {_short(each.prompt)}\n"
            f"response: {_short(each.response)}"
            for each, reward in shown
        )
        self._report.show("rollout/samples", f"\n{'-' * 40}\n".join(texts), iteration + self._steps_a_rollout)
        return rewards

    def _batches(self, responses: list[Response]) -> tuple[Batches, int]:
        """A step's, padded to its longest response, whatever the layout."""
        r = self._task.settings
        longest = max(response.length for response in responses)
        length = min(self._settings.seq_length, longest + -longest % self._multiple)
        bounds = (1 - r.eps_clip, 1 + r.eps_clip_high)
        mine = [
            MicroBatch([responses[number] for number in numbers], length, bounds, self._measured)
            for numbers in self._replica.training_batches(0, len(responses))
        ]
        return [iter(mine) for _ in self._trainer.chunks], length

    def _share_measurements(self) -> None:
        """The last stage of each replica has those of its own responses."""
        assert self._rollout
        numbers = {id(response): number for number, response in enumerate(self._rollout.responses)}
        mine = {
            numbers[id(response)]: pair
            for responses, values in self._measured
            for response, pair in zip(responses, values.T.tolist(), strict=True)
        }
        self._measured.clear()
        for theirs in self._ranks.gather(mine):
            for number, (old, gap) in theirs.items():
                self._rollout.responses[number].old = old
                self._rollout.responses[number].gap = gap

    def after_step(self, at: Position, step: Step) -> Record | None:
        rollout = self._rollout
        assert rollout
        if not rollout.trained:
            self._share_measurements()
        rollout.trained += len(self._stepping)
        rollout.clipped_shares.append(step.others[CLIPPED])
        if not rollout.is_used_up:
            return None
        return {"kind": "rollout", "iteration": at.iteration, "rollout": self._count} | rollout.measures()

    def position_after(self, consumed: int) -> dict[str, Any]:
        sources = [self._source | {"cursor": self._cursor}]
        return {"sources": sources, "rollouts": self._count, "steps_a_rollout": self._steps_a_rollout}

    def files(self) -> dict[str, bytes]:
        """Within a rollout, the weights that made it are gone, so it is kept whole."""
        is_within = self._ranks.is_first and self._rollout and not self._rollout.is_used_up
        if is_within and self._rollout:
            return {stored.FILE: self._rollout.to_bytes()}
        return {}

    def samples_of(self, first: int, micro_batches: list[int]) -> list[int]:
        return sorted(set().union(*self._ranks.gather(self._replica.positions_in(first, micro_batches))))

    def in_words(self, positions: list[int]) -> str:
        places = list(dict.fromkeys(self._stepping[position - self._first_sample].place for position in positions))
        more = f" and {len(places) - _NAMED} more" if len(places) > _NAMED else ""
        return f"the responses to {'; '.join(places[:_NAMED])}{more}"

    def summary(self) -> Iterator[tuple[str, str]]:
        s = self._settings
        r = self._task.settings
        source = self._source
        yield "steps", f"{s.train_iters:,} of {s.global_batch_size:,} responses, {self._steps_a_rollout} a rollout"
        yield "rollouts", f"{r.num_rollout:,} of {r.rollout_batch_size:,} prompts times {r.n_samples_per_prompt}"
        yield "generator", f"SGLang at {', '.join(r.urls)}" if r.urls else "transformers, colocated"
        epochs = r.num_rollout * r.rollout_batch_size / source["rows"]
        yield "prompts", f"{source['name']}: {source['rows']:,} rows, {epochs:.3g} epochs"

    def warnings(self) -> Iterator[str]:
        r = self._task.settings
        if not r.urls and r.rollout_timeout_minutes != RolloutSettings.rollout_timeout_minutes:
            yield f"rollout_timeout_minutes={r.rollout_timeout_minutes!r} has no effect without rollout servers."

    def close(self) -> None:
        self._rewards.close()
        if self._generator:
            self._generator.close()


def _short(text: str) -> str:
    half = _SHOWN_CHARACTERS // 2
    if len(text) <= _SHOWN_CHARACTERS:
        return text
    return f"{text[:half]} [...] {text[-half:]}"
