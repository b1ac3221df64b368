import pytest

from index.errors import OverloadedError
from index.query.messages import Query
from index.rules.filters import MAX_PASSES, compile_filter
from scheduler.batcher import Batcher, Limits, Load


def numbers(items):
    return [item.number for item in items]


def test_batches_keep_the_order_of_arrival_and_large_queries_fill_them_sooner():
    batcher = Batcher(Limits(batch=4, deadline_seconds=5))
    shapes = [(1, 0), (1, 9), (3000, 9), (3000, 9), *[(1, 9)] * 5]
    queries = [(n, Query(route="retrieve", candidates=size, arrived=at)) for n, (size, at) in enumerate(shapes)]
    batcher.add(b"one", queries[:6])
    batcher.add(b"other", queries[6:])
    assert list(map(numbers, batcher.take(10))) == [[1, 2, 3], [0]]
    assert (batcher.load(b"one").others, batcher.load(b"other").others) == (3, 2)
    assert [numbers(batcher.take(10)[0]) for _ in range(3)] == [[4, 5, 6, 7], [8], []]


def test_a_batch_of_slow_queries_is_short_and_never_empty():
    batcher = Batcher(Limits())
    batcher.add(b"", [(n, Query(route="retrieve")) for n in range(40)])
    for seconds, size in ((0.04, 7), (9, 1)):
        for _ in range(20):
            batcher.record(32, 32 * seconds)
        assert len(batcher.take(0)[0]) == size


def test_the_whole_servers_backlog_decides_a_refusal():
    limits = Limits(batch=4, queue=100, wait_seconds=1)
    for load, unanswered in ((Load(5, 0.1), 5), (Load(0, 9), 3), (Load(500, 9), 0), (Load(98, 0), 1)):
        load.admit(unanswered, limits)
    for load, unanswered in ((Load(6, 0.1), 5), (Load(0, 9), 4), (Load(99, 0), 1)):
        with pytest.raises(OverloadedError):
            load.admit(unanswered, limits)


def test_large_filters_fill_a_batch_sooner():
    for passes, expected in ((1, 32), (MAX_PASSES, 2)):
        rule = compile_filter({"all": [{"field": "id", "in": [0, 999_999]}] * passes}, "")
        batcher = Batcher(Limits())
        batcher.add(b"", [(n, Query(route="retrieve", candidates=1_000, filter=rule)) for n in range(40)])
        assert len(batcher.take(0)[0]) == expected
