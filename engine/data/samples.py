"""The built-in datasets: windows on token streams, for training and for held-out scoring."""

from bisect import bisect_right
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from pretrain_engine.data.documents import DocumentRules
from pretrain_engine.data.order import Blend, keyed_number, permuted
from pretrain_engine.data.streams import Stream, fingerprint

type Sample = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Stretch:
    """The tokens of a stream from `start` up to `stop`."""

    stream: Stream
    start: int
    stop: int

    @property
    def tokens(self) -> int:
        return self.stop - self.start


def _sample(window: np.ndarray, seq_length: int, rules: DocumentRules) -> Sample:
    """A window shorter than `seq_length + 1` is padded, and the padding is masked."""
    ids = torch.from_numpy(np.pad(window, (0, seq_length + 1 - len(window))))
    tokens = ids[:-1].clone()
    sample = {
        "tokens": tokens,
        "labels": ids[1:],
        "loss_mask": rules.loss_mask(tokens, (torch.arange(seq_length) < len(window) - 1).float()),
        "position_ids": rules.position_ids(tokens),
    }
    return sample | {"attention_mask": rules.attention_mask(tokens)} if rules.dense_mask else sample


class TrainingSamples(Dataset[Sample]):
    """The run's samples, already in their order.

    Each epoch of a source cuts it into windows that share one token, and visits each once, in an
    order that follows from the seed, the source's content and the epoch.
    """

    def __init__(
        self,
        sources: list[tuple[Stretch, float | None]],
        seq_length: int,
        seed: int,
        length: int,
        rules: DocumentRules,
    ) -> None:
        self.stretches = [stretch for stretch, _ in sources]
        self.windows = [(stretch.tokens - 1) // seq_length for stretch in self.stretches]
        self.blend = Blend([weight or windows for (_, weight), windows in zip(sources, self.windows, strict=True)])
        self._seq_length, self._seed, self.length, self._rules = seq_length, seed, length, rules
        seen: Counter[str] = Counter()
        self._keys = []
        for stretch in self.stretches:
            content = f"{fingerprint(stretch.stream)}:{stretch.start}:{stretch.stop}"
            self._keys.append(f"{content}:{seen[content]}")  # a source named twice gets two orders
            seen[content] += 1
        self._blend_start = 0  # the sample at which the present sources and weights took effect
        self._origins = [0] * len(sources)  # each source's cursor at that sample

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, position: int) -> Sample:
        if not self._blend_start <= position < self.length:
            raise IndexError(position)
        stream, start = self.locate(position)
        return _sample(stream.read(start, self._seq_length + 1), self._seq_length, self._rules)

    def locate(self, position: int) -> tuple[Stream, int]:
        """The sample's source, and its first token there."""
        source, count = self.blend.locate(position - self._blend_start)
        stretch, windows = self.stretches[source], self.windows[source]
        epoch, place = divmod(self._origins[source] + count, windows)
        key = keyed_number(self._seed, self._keys[source], epoch)
        # The tokens that fill no window lie partly at the start, differently in each epoch.
        offset = key % (stretch.tokens - windows * self._seq_length)
        return stretch.stream, stretch.start + offset + permuted(place, windows, key) * self._seq_length

    def position_after(self, consumed: int) -> dict[str, Any]:
        """Where each source stands after this many samples, as a checkpoint keeps it."""
        counts = self.blend.counts(consumed - self._blend_start)
        columns = zip(self._keys, self.stretches, self.blend.shares, self._origins, counts, strict=True)
        return {
            "blend_start": self._blend_start,
            "sources": [
                {
                    "key": key,
                    "name": stretch.stream.name,
                    "share": float(share),
                    "origin": origin,
                    "cursor": origin + count,
                }
                for key, stretch, share, origin, count in columns
            ],
        }

    def continue_from(self, saved: dict[str, Any], consumed: int) -> None:
        """Each source goes on from its cursor. One that the position does not know starts at zero."""
        sources = saved.get("sources", [])
        blend = list(zip(self._keys, self.blend.shares, strict=True))
        if [(source["key"], source["share"]) for source in sources] == blend:
            self._blend_start, self._origins = saved["blend_start"], [source["origin"] for source in sources]
        else:
            cursors = {source["key"]: source["cursor"] for source in sources}
            self._blend_start, self._origins = consumed, [cursors.get(key, 0) for key in self._keys]


class HeldOutSamples(Dataset[Sample]):
    """Consecutive windows that predict every token of each stretch but its first, once."""

    def __init__(self, stretches: list[Stretch], seq_length: int, rules: DocumentRules) -> None:
        self.stretches, self._seq_length, self._rules = stretches, seq_length, rules
        self._firsts = [0, *accumulate(-(-(stretch.tokens - 1) // seq_length) for stretch in stretches)]

    @cached_property
    def identity(self) -> str:
        return " ".join(f"{fingerprint(each.stream)}:{each.start}:{each.stop}" for each in self.stretches)

    def __len__(self) -> int:
        return self._firsts[-1]

    def __getitem__(self, index: int) -> Sample:
        if not 0 <= index < len(self):
            raise IndexError(index)
        if len(self.stretches) > 1:  # so that the first few batches hold every source
            index = permuted(index, len(self), 0)
        source = bisect_right(self._firsts, index) - 1
        stretch = self.stretches[source]
        start = stretch.start + (index - self._firsts[source]) * self._seq_length
        window = stretch.stream.read(start, min(self._seq_length + 1, stretch.stop - start))
        return _sample(window, self._seq_length, self._rules)
