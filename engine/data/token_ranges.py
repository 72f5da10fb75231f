"""The part of a source that one purpose gets, and how it is cut into samples.

Checkpoints hold positions among these samples, so the cuts must never change.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from pretrain_engine.data.chat.packing import Packs
from pretrain_engine.data.documents import DocumentRules, Sample
from pretrain_engine.data.hdf5 import SampleFiles
from pretrain_engine.data.leftovers import Cutting, FirstCutting, Leftovers
from pretrain_engine.data.order import permuted
from pretrain_engine.data.streams import Stream, fingerprint


def _sample(fields: dict[str, np.ndarray], rules: DocumentRules) -> Sample:
    given = {key: torch.tensor(values) for key, values in fields.items()}
    tokens = given["tokens"]
    sample = {
        "tokens": tokens,
        "labels": given["labels"],
        "loss_mask": rules.loss_mask(tokens, given.get("loss_mask", torch.ones_like(tokens)).float()),
        "position_ids": rules.position_ids(tokens, given.get("position_ids")),
    }
    if rules.dense_mask:
        return sample | {"attention_mask": rules.attention_mask(tokens)}
    return sample


@dataclass(frozen=True)
class TokenRange:
    """The tokens of a stream from `start` up to `stop`."""

    stream: Stream
    start: int
    stop: int
    unit = "token"

    @property
    def tokens(self) -> int:
        return self.stop - self.start

    @cached_property
    def key(self) -> str:
        return f"{fingerprint(self.stream)}:{self.start}:{self.stop}"

    def windows(self, seq_length: int) -> int:
        """Training samples in an epoch. Neighbours share one token."""
        return (self.tokens - 1) // seq_length

    def stretches_at(self, place: int, key: int, seq_length: int) -> list[tuple[int, int]]:
        """The start and the stop of the sample at that place in the epoch that has that key."""
        start = self.first_window(key, seq_length) + permuted(place, self.windows(seq_length), key) * seq_length
        return [(start, start + seq_length)]

    def first_window(self, key: int, seq_length: int) -> int:
        """The tokens that fill no window lie partly at the start, differently in each epoch."""
        return self.start + key % (self.tokens - self.windows(seq_length) * seq_length)

    def scoring_starts(self, seq_length: int) -> range:
        """Of the samples that predict every token but the first, once."""
        return range(self.start, self.stop - 1, seq_length)

    def sample(self, start: int, seq_length: int, rules: DocumentRules) -> Sample:
        """A window that is cut short by the end is padded, and the padding is masked."""
        window = self.stream.read(start, min(seq_length + 1, self.stop - start))
        ids = np.pad(window, (0, seq_length + 1 - len(window)))
        mask = np.arange(seq_length) < len(window) - 1
        return _sample({"tokens": ids[:-1], "labels": ids[1:], "loss_mask": mask}, rules)

    def training_sample(self, stretches: list[tuple[int, int]], seq_length: int, rules: DocumentRules) -> Sample:
        """Several runs of input tokens are joined as if they were one text."""
        if len(stretches) == 1:
            return self.sample(stretches[0][0], seq_length, rules)
        parts = [self.stream.read(start, stop - start) for start, stop in stretches]
        ids = np.concatenate([*parts, self.stream.read(stretches[-1][1], 1)])
        return _sample({"tokens": ids[:-1], "labels": ids[1:]}, rules)

    def leftovers(self, taken: Sequence[Sequence[int]], seq_length: int, key: int) -> Leftovers:
        """What is left of an epoch after it gave that many samples at each of those lengths."""
        lengths = [length for length, _ in taken]
        cutting: Cutting = FirstCutting(self.first_window(key, lengths[0]), self.windows(lengths[0]), lengths[0], key)
        for (_, count), length in zip(taken, [*lengths[1:], seq_length], strict=True):
            cutting = Leftovers(cutting, count, length, key)
        assert isinstance(cutting, Leftovers)
        return cutting


@dataclass(frozen=True)
class Rows:
    """The same, for finished samples from `start` up to `stop`."""

    stream: SampleFiles
    start: int
    stop: int
    unit = "sample"

    @property
    def tokens(self) -> int:
        return (self.stop - self.start) * self.stream.seq_length

    @cached_property
    def key(self) -> str:
        return f"{self.stream.fingerprint()}:{self.start}:{self.stop}"

    def windows(self, _seq_length: int) -> int:
        return self.stop - self.start

    def stretches_at(self, place: int, key: int, _seq_length: int) -> list[tuple[int, int]]:
        row = self.start + permuted(place, self.stop - self.start, key)
        return [(row, row + 1)]

    def training_sample(self, stretches: list[tuple[int, int]], seq_length: int, rules: DocumentRules) -> Sample:
        return self.sample(stretches[0][0], seq_length, rules)

    def scoring_starts(self, _seq_length: int) -> range:
        return range(self.start, self.stop)

    def sample(self, start: int, _seq_length: int, rules: DocumentRules) -> Sample:
        return _sample(self.stream.sample(start), rules)


type Share = TokenRange | Rows | Packs
