import json
import random
import tracemalloc
from collections import Counter

import numpy as np
import pytest

from pretrain_engine.data.documents import DocumentRules
from pretrain_engine.data.loader import Replica
from pretrain_engine.data.order import Blend, permuted
from pretrain_engine.data.samples import HeldOutSamples, TrainingSamples
from pretrain_engine.data.token_ranges import TokenRange


class Counting:
    """A stream whose tokens tell where they are."""

    def __init__(self, first, tokens):
        self.name, self.first, self.tokens = f"from {first}", first, tokens

    def read(self, start, count):
        assert 0 <= start <= start + count <= self.tokens
        return np.arange(start, start + count) + self.first


def whole(first, tokens):
    return TokenRange(Counting(first, tokens), 0, tokens)


def samples(sources, length=1000, seed=1):
    return TrainingSamples(sources, 4, seed, length, DocumentRules())


def starts(dataset, positions):
    return [int(dataset[position]["tokens"][0]) for position in positions]


@pytest.mark.parametrize("size", [1, 2, 3, 16, 17, 1000])
def test_shuffle_is_a_permutation(size):
    assert sorted(permuted(index, size, 5) for index in range(size)) == list(range(size))


def test_shuffle_has_no_favourite_places():
    counts = Counter(permuted(3, 10, key * 2**40 + key) for key in range(5000))
    assert all(400 < counts[place] < 600 for place in range(10))
    order = [permuted(index, 10_000, 7) for index in range(10_000)]
    assert abs(np.corrcoef(order[:-1], order[1:])[0, 1]) < 0.05


@pytest.mark.parametrize("seed", range(10))
def test_blend_is_all_samples_sorted_by_when_they_are_due(seed):
    choose = random.Random(seed)
    weights = [choose.choice([1, 1, 2, 0.01, choose.random()]) for _ in range(choose.randint(1, 9))]
    blend = Blend(weights)
    due = sorted(((k + 0.5) / share, source, k) for source, share in enumerate(blend.shares) for k in range(300))
    expected = [(source, k) for _, source, k in due[:300]]
    assert [blend.locate(position) for position in range(300)] == expected
    assert blend.counts(200) == [sum(source == each for source, _ in expected[:200]) for each in range(len(weights))]
    assert blend.counts(10**12) == pytest.approx(blend.shares * 10**12, abs=len(weights))


def test_each_epoch_visits_every_window_once_in_a_new_order():
    dataset = samples([(whole(0, 83), None)])
    epochs = [starts(dataset, range(20 * epoch, 20 * epoch + 20)) for epoch in range(12)]
    for epoch in epochs:
        assert sorted(epoch) == list(range(min(epoch), min(epoch) + 80, 4))
    assert len({tuple(epoch) for epoch in epochs}) == 12
    assert {min(epoch) for epoch in epochs} == {0, 1, 2}, "the tokens that fill no window get their turn"
    assert dataset[0]["labels"].tolist() == (dataset[0]["tokens"] + 1).tolist()


def test_order_follows_the_seed_and_never_the_runs_length():
    source = [(whole(0, 83), None)]
    assert starts(samples(source, 30), range(30)) == starts(samples(source, 9000), range(30))
    assert starts(samples(source, seed=2), range(30)) != starts(samples(source), range(30))


def test_a_changed_blend_neither_skips_nor_repeats_a_sources_samples():
    a, b, new = whole(0, 401), whole(1000, 201), whole(2000, 101)
    first = samples([(a, 3), (b, 1)])
    second = samples([(new, 1), (b, 2), (a, 1)])
    second.continue_from(first.position_after(37), 37)
    third = samples([(new, 1), (b, 2), (a, 1)])
    third.continue_from(second.position_after(90), 90)
    assert starts(third, range(90, 200)) == starts(second, range(90, 200))

    seen = starts(first, range(37)) + starts(second, range(37, 200))
    for number, token_range in enumerate((a, b, new)):
        its_own = [start for start in seen if start // 1000 == number]
        assert its_own == starts(samples([(token_range, None)]), range(len(its_own)))


@pytest.mark.parametrize("seed", range(10))
def test_whatever_the_blends_of_a_runs_parts_each_source_goes_on_where_it_was(seed):
    choose = random.Random(seed)
    pool = [whole(1000 * number, choose.randint(5, 300)) for number in range(4)]
    seen, position = [], {}
    for _ in range(8):  # sources also leave, and come back
        part = samples([(each, choose.random() + 0.01) for each in choose.sample(pool, choose.randint(1, 4))])
        part.continue_from(json.loads(json.dumps(position)), len(seen))
        seen += starts(part, range(len(seen), len(seen) + choose.randint(0, 60)))
        position = part.position_after(len(seen))
    for number, token_range in enumerate(pool):
        its_own = [start for start in seen if start // 1000 == number]
        assert its_own == starts(samples([(token_range, None)]), range(len(its_own)))


def test_the_order_of_a_trillion_tokens_takes_no_memory():
    tracemalloc.start()
    sources = [(whole(10**11 * number, 10**10), number + 1) for number in range(100)]
    dataset = TrainingSamples(sources, 4096, 1, 10**12 // 4096, DocumentRules())
    last = starts(dataset, range(len(dataset) - 50, len(dataset)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (len(set(last)), peak < 2**21) == (50, True)


def test_held_out_windows_predict_every_token_but_the_first_once():
    dataset = HeldOutSamples([whole(0, 11), TokenRange(Counting(100, 50), 20, 29)], 4, DocumentRules())
    predicted = [label for sample in dataset for label in sample["labels"][sample["loss_mask"] > 0].tolist()]
    assert sorted(predicted) == [*range(1, 11), *range(121, 129)]


@pytest.mark.parametrize(("replicas", "size", "count"), [(1, 4, 11), (3, 2, 5), (4, 2, 1), (2, 7, 27), (2, 2, 8)])
def test_scoring_batches_are_full_and_count_each_sample_once(replicas, size, count):
    weights = Counter()
    for rank in range(replicas):
        plan = Replica(rank, replicas, size).scoring_batches(count, multiple=2)
        assert len(plan) % 2 == 0
        for batch, weight in plan:
            assert len(batch) == size
            for index in batch:
                weights[index] += weight
    assert weights == pytest.approx(dict.fromkeys(range(count), 1))
