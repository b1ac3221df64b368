"""The heaviest calls that the limits let in, or only just refuse, and how long they keep another caller waiting."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import orjson

from benchmarks.report import Row
from benchmarks.service import servers, workload
from benchmarks.service.parts import RECOMMEND, RETRIEVE, Bench, meanwhile
from benchmarks.service.real import serving_a_copy
from benchmarks.service.servers import Server

_SCORE, _ADS = "/v1/score", "/admin/ads"
_REFUSALS = 7
_MEMORY_SECONDS = 0.1


class _Case(NamedTuple):
    name: str
    path: str
    body: Any
    repeats: int = 1
    callers: int = 1
    by_admin: bool = True


def heavy(bench: Bench) -> Iterator[Row]:
    """Meanwhile one caller retrieves, another pauses an ad, and the memory of all processes is read."""
    with serving_a_copy(bench, "heavy") as server, servers.peer() as peer:
        peer.wait()
        for case in _cases(bench.ads):
            sent = orjson.dumps(case.body)
            row = _beside_others(server, case, sent)
            yield row | (_beside_a_parse(server, peer, case.path, sent) if row["status"] >= 400 else {})


def _beside_others(server: Server, case: _Case, sent: bytes) -> dict[str, Any]:
    memory = []
    with (
        meanwhile(lambda: server.call("POST", RETRIEVE, b'{"k": 1}'), 0.02) as retrievals,
        meanwhile(lambda: server.call("PATCH", f"{_ADS}/1", b'{"status": "paused"}'), 0.05) as pauses,
        meanwhile(lambda: memory.append(server.host_mib()), _MEMORY_SECONDS),
        ThreadPoolExecutor(case.callers) as callers,
    ):
        responses = list(
            callers.map(lambda _: server.post(case.path, sent, by_admin=case.by_admin), range(case.repeats))
        )
    return {
        "call": case.name,
        "MB": len(sent) / 1e6,
        "status": min(response.status_code for response in responses),
        "seconds": min(response.elapsed.total_seconds() for response in responses),
        "worst retrieval s": max(retrievals),
        "worst pause s": max(pauses),
        "most host MiB": max(memory),
        "summed peaks MiB": server.peak_mib(),
    }


def _beside_a_parse(server: Server, peer: Server, path: str, sent: bytes) -> dict[str, float]:
    """With no other caller, in turns with a route that only reads the body and parses it with orjson."""
    refusals, parses = [], []
    for _ in range(_REFUSALS):
        refusals.append(server.post(path, sent).elapsed.total_seconds())
        parses.append(peer.post("/parsed", sent).raise_for_status().elapsed.total_seconds())
        time.sleep(refusals[-1])  # a front end rests after a large body
    return {"refusal s": min(refusals), "plain parse s": min(parses), "over a parse": min(refusals) / min(parses)}


def _cases(ads: int) -> Iterator[_Case]:
    history = [{"ad": str(ad % ads)} for ad in range(10_000)]
    in_words = [{"ad": "1", "time": f"{1 + n % 28} March {1990 + n // 28 % 400} 9:30 PM"} for n in range(10_000)]
    records = workload.ad_table(min(ads, 10_000)).drop_columns("ad_id").to_pylist()
    clauses = [{"field": "bid", "in": [n / 100]} for n in range(5_000)]
    keys = {f"{n:x}": 0 for n in range(1_300_000)}
    refused = {"k": 0, "model": "m" * (15 << 20)}

    def new_ads(count: int, note: int) -> dict[str, Any]:
        fields = [record | {"note": "x" * note} for record in records]
        return {"ads": [{"id": f"{count}-{note}-{n}", "fields": fields[n % len(fields)]} for n in range(count)]}

    yield _Case("70 refused bodies", RETRIEVE, refused, repeats=70)
    yield _Case("70 refused bodies at once", RETRIEVE, refused, repeats=70, callers=70)
    yield _Case("the same, with no token", RETRIEVE, refused, repeats=70, callers=70, by_admin=False)
    yield _Case("k 10,000 with a long name", RETRIEVE, {"k": 10_000, "fields": ["n" * 30_000]})
    yield _Case("k 10,000 with 50 fields", RETRIEVE, {"k": 10_000, "fields": [f"ad{n}" for n in range(50)]})
    yield _Case("1.3M unknown keys", RETRIEVE, keys, repeats=3)
    yield _Case("1.3M fields of a user", RETRIEVE, {"user": keys}, repeats=3)
    yield _Case("10,000 candidates", RECOMMEND, {"k": 10_000, "per_advertiser": 2})
    yield _Case("10,000 rows and clicks", _SCORE, {"user": {"history": history}, "rows": records})
    yield _Case("5,000 bid clauses", RETRIEVE, {"filter": {"any": clauses}})
    yield _Case("10,000 times in words", RECOMMEND, {"user": {"history": in_words}})
    yield _Case("a list of a million values", "/admin/users", {"users": [{"id": "u0", "user0": [*range(10**6)]}]})
    yield _Case("100,000 new ads", _ADS, new_ads(100_000, 400))
    yield _Case("70,000 new ads", _ADS, new_ads(70_000, 0))
    for count, note in ((5_000, 1_000), (5_000, 1), (5_000, 2), (4_000, 0)):
        yield _Case(f"{count:,} new ads", _ADS, new_ads(count, note))
    yield _Case("one edit, after those 19,000", _ADS, {"ads": [{"id": "2", "fields": {"note": "x"}}]})
