"""The heaviest calls that the limits let in, or only just refuse, and how long they keep another caller waiting."""

import time
from collections.abc import Iterator
from typing import Any

import orjson

from benchmarks.report import Row
from benchmarks.service import workload
from benchmarks.service.parts import RECOMMEND, RETRIEVE, Bench, meanwhile
from benchmarks.service.real import serving_a_copy

_SCORE, _ADS = "/v1/score", "/admin/ads"


def heavy(bench: Bench) -> Iterator[Row]:
    """Meanwhile one caller retrieves, another pauses an ad, and the memory of all processes is read."""
    with serving_a_copy(bench, "heavy") as server:
        for name, path, body, repeats in _cases(bench.ads):
            sent, memory = orjson.dumps(body), [0.0]
            started = time.monotonic()
            orjson.loads(sent)
            parse_seconds = time.monotonic() - started

            def watch_memory(memory: list[float] = memory) -> None:
                memory.append(server.host_mib())
                time.sleep(0.2)

            with (
                meanwhile(lambda: server.call("POST", RETRIEVE, b'{"k": 1}'), 0.02) as retrievals,
                meanwhile(lambda: server.call("PATCH", f"{_ADS}/1", b'{"status": "paused"}'), 0.05) as pauses,
                meanwhile(watch_memory),
            ):
                responses = [server.post(path, sent) for _ in range(repeats)]
            yield {
                "call": name,
                "MB": len(sent) / 1e6,
                "status": responses[-1].status_code,
                "seconds": min(response.elapsed.total_seconds() for response in responses),
                "plain parse s": parse_seconds,
                "worst retrieval s": max(retrievals),
                "worst pause s": max(pauses),
                "most host MiB": max(memory),
            }


def _cases(ads: int) -> Iterator[tuple[str, str, Any, int]]:
    history = [{"ad": str(ad % ads)} for ad in range(10_000)]
    in_words = [{"ad": "1", "time": f"{1 + n % 28} March {1990 + n // 28 % 400} 9:30 PM"} for n in range(10_000)]
    records = workload.ad_table(min(ads, 10_000)).drop_columns("ad_id").to_pylist()
    yield "70 refused bodies", RETRIEVE, {"k": 0, "model": "m" * (15 << 20)}, 70
    yield "k 10,000 with a long name", RETRIEVE, {"k": 10_000, "fields": ["n" * 30_000]}, 1
    yield "k 10,000 with 50 fields", RETRIEVE, {"k": 10_000, "fields": [f"ad{n}" for n in range(50)]}, 1
    yield "1.3M unknown keys", RETRIEVE, {f"{n:x}": 0 for n in range(1_300_000)}, 3
    yield "10,000 candidates", RECOMMEND, {"k": 10_000, "per_advertiser": 2}, 1
    yield "10,000 rows and clicks", _SCORE, {"user": {"history": history}, "rows": records}, 1
    clauses = [{"field": "bid", "in": [n / 100]} for n in range(5_000)]
    yield "5,000 bid clauses", RETRIEVE, {"filter": {"any": clauses}}, 1
    yield "10,000 times in words", RECOMMEND, {"user": {"history": in_words}}, 1
    yield "a list of a million values", "/admin/users", {"users": [{"id": "u0", "user0": [*range(10**6)]}]}, 1
    for count, note in ((100_000, 400), (5_000, 1_000)):
        new = [{"id": f"{count}-{n}", "fields": records[n % len(records)] | {"note": "x" * note}} for n in range(count)]
        yield f"{count:,} new ads", _ADS, {"ads": new}, 1
