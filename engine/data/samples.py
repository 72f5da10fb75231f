"""The built-in datasets: a blend's samples in the order of training, and held-out ones for scoring."""

from bisect import bisect_right
from collections import Counter
from itertools import accumulate
from typing import Any

from torch.utils.data import Dataset

from pretrain_engine.data.documents import DocumentRules
from pretrain_engine.data.order import Blend, keyed_number, permuted
from pretrain_engine.data.token_ranges import Sample, Share


class TrainingSamples(Dataset[Sample]):
    """The run's samples, already in their order.

    Each epoch of a source visits each of its samples once, in an order that follows from the seed,
    the source's content and the epoch.
    """

    def __init__(
        self,
        sources: list[tuple[Share, float | None]],
        seq_length: int,
        seed: int,
        length: int,
        rules: DocumentRules,
    ) -> None:
        self.ranges = [token_range for token_range, _ in sources]
        self.windows = [token_range.windows(seq_length) for token_range in self.ranges]
        self.blend = Blend([weight or windows for (_, weight), windows in zip(sources, self.windows, strict=True)])
        self._seq_length = seq_length
        self._seed = seed
        self.length = length
        self._rules = rules
        seen: Counter[str] = Counter()
        self._keys = []
        for token_range in self.ranges:
            self._keys.append(f"{token_range.key}:{seen[token_range.key]}")  # a source named twice gets two orders
            seen[token_range.key] += 1
        self._blend_start = 0  # the sample at which the present sources and weights took effect
        self._origins = [0] * len(sources)  # each source's cursor at that sample
        self._resting: dict[str, int] = {}  # the cursors of sources that the run had earlier

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, position: int) -> Sample:
        if not self._blend_start <= position < self.length:
            raise IndexError(position)
        token_range, start = self.locate(position)
        return token_range.sample(start, self._seq_length, self._rules)

    def locate(self, position: int) -> tuple[Share, int]:
        """The sample's source, and its start there."""
        source, count = self.blend.locate(position - self._blend_start)
        epoch, place = divmod(self._origins[source] + count, self.windows[source])
        token_range = self.ranges[source]
        key = keyed_number(self._seed, self._keys[source], epoch)
        return token_range, token_range.training_start(place, key, self._seq_length)

    def position_after(self, consumed: int) -> dict[str, Any]:
        """Where each source stands after this many samples, as a checkpoint keeps it."""
        counts = self.blend.counts(consumed - self._blend_start)
        columns = zip(self._keys, self.ranges, self.blend.shares, self._origins, counts, strict=True)
        return {
            "blend_start": self._blend_start,
            "sources": [
                {
                    "key": key,
                    "name": token_range.stream.name,
                    "share": float(share),
                    "origin": origin,
                    "cursor": origin + count,
                }
                for key, token_range, share, origin, count in columns
            ],
            "resting": self._resting,
        }

    def continue_from(self, saved: dict[str, Any], consumed: int) -> None:
        """Each source goes on from its cursor. One that the position does not know starts at zero."""
        sources = saved.get("sources", [])
        cursors = saved.get("resting", {}) | {source["key"]: source["cursor"] for source in sources}
        present = set(self._keys)
        self._resting = {key: cursor for key, cursor in cursors.items() if key not in present}
        blend = list(zip(self._keys, self.blend.shares, strict=True))
        if [(source["key"], source["share"]) for source in sources] == blend:
            self._blend_start = saved["blend_start"]
            self._origins = [source["origin"] for source in sources]
        else:
            self._blend_start = consumed
            self._origins = [cursors.get(key, 0) for key in self._keys]


class HeldOutSamples(Dataset[Sample]):
    """Samples that predict each held-out token once."""

    def __init__(self, ranges: list[Share], seq_length: int, rules: DocumentRules) -> None:
        self.ranges = ranges
        self._seq_length = seq_length
        self._rules = rules
        self._starts = [token_range.scoring_starts(seq_length) for token_range in ranges]
        self._firsts = [0, *accumulate(map(len, self._starts))]
        self.identity = " ".join(token_range.key for token_range in ranges)

    def __len__(self) -> int:
        return self._firsts[-1]

    def __getitem__(self, index: int) -> Sample:
        if not 0 <= index < len(self):
            raise IndexError(index)
        if len(self.ranges) > 1:  # so that the first few batches hold every source
            index = permuted(index, len(self), 0)
        source = bisect_right(self._firsts, index) - 1
        start = self._starts[source][index - self._firsts[source]]
        return self.ranges[source].sample(start, self._seq_length, self._rules)
