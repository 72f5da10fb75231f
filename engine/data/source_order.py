"""The order of one source's samples: epoch after epoch, and through changes of `seq_length`."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from pretrain_engine.data.chat.packing import PackedLeftovers
from pretrain_engine.data.leftovers import Leftovers
from pretrain_engine.data.order import keyed_number
from pretrain_engine.data.token_ranges import Rows, Share

# Of an epoch that began at another length: its number, and how many samples it gave at each earlier length.
# It is {"epoch": 0, "taken": [[seq_length, samples], ...]} in a checkpoint.
type Begun = dict[str, Any]


@dataclass(frozen=True)
class SourceOrder:
    """Each epoch visits each sample once, in an order that follows from the seed, the source's key and the epoch.

    With `begun`, the samples are numbered from the change of length, and the rest of that epoch comes first.
    """

    token_range: Share
    seed: int
    key: str
    seq_length: int
    begun: Begun | None = None

    @cached_property
    def windows(self) -> int:
        return self.token_range.windows(self.seq_length)

    @cached_property
    def _leftovers(self) -> Leftovers | PackedLeftovers:
        assert self.begun and not isinstance(self.token_range, Rows)
        key = keyed_number(self.seed, self.key, self.begun["epoch"])
        return self.token_range.leftovers(self.begun["taken"], self.seq_length, key)

    def _in_whole_epochs(self, number: int) -> int | None:
        """The sample's number if all epochs had had this length. None for one of the begun epoch."""
        if not self.begun:
            return number
        left = self._leftovers.count_up_to(number + 1)
        if number < left:
            return None
        return int(self.begun["epoch"] + 1) * self.windows + number - left

    def stretches_of(self, number: int) -> list[tuple[int, int]]:
        """The starts and stops of the sample's parts. A text's sample nearly always has one."""
        plain = self._in_whole_epochs(number)
        if plain is None:
            return self._leftovers.stretches_of(number)
        epoch, place = divmod(plain, self.windows)
        return self.token_range.stretches_at(place, keyed_number(self.seed, self.key, epoch), self.seq_length)

    def at_length(self, seq_length: int, cursor: int) -> tuple["SourceOrder", int]:
        """The order that goes on after `cursor` samples of this one, and the cursor in that."""
        if seq_length == self.seq_length or isinstance(self.token_range, Rows):
            return self, cursor
        plain = self._in_whole_epochs(cursor)
        if plain is None:
            assert self.begun
            begun = self.begun | {"taken": [*self.begun["taken"], [self.seq_length, cursor]]}
        else:
            epoch, place = divmod(plain, self.windows)
            if not place:
                order = SourceOrder(self.token_range, self.seed, self.key, seq_length)
                return order, epoch * order.windows
            begun = {"epoch": epoch, "taken": [[self.seq_length, place]]}
        return SourceOrder(self.token_range, self.seed, self.key, seq_length, begun), 0

    def epochs_after(self, cursor: int) -> float:
        if not self.begun:
            return cursor / self.windows
        tokens = sum(length * taken for length, taken in self.begun["taken"]) + cursor * self.seq_length
        return float(self.begun["epoch"] + tokens / self.token_range.tokens)

    def joined_before(self, cursor: int) -> int:
        """How many of the samples before the cursor are not one stretch of the source."""
        return self._leftovers.joined_among(cursor) if self.begun else 0
