"""The heaviest calls that the limits let in, or only just refuse, and how long they keep another caller waiting.

The run fails if another caller waits a second, or if the server passes its cap on memory.
"""

import contextlib
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import httpx
import orjson

from benchmarks.report import Row
from benchmarks.service import servers, workload
from benchmarks.service.parts import RECOMMEND, RETRIEVE, Bench, meanwhile
from benchmarks.service.real import serving_a_copy
from benchmarks.service.servers import Server

_SCORE, _ADS = "/v1/score", "/admin/ads"
_REFUSALS = 5
_MEMORY_SECONDS = 0.02
_CAP_MIB = 3 * 1024
_LONGEST_WAIT = 1.0


class _Case(NamedTuple):
    name: str
    path: str
    body: Any
    repeats: int = 1
    callers: int = 1
    by_admin: bool = True
    method: str = "POST"


def heavy(bench: Bench) -> Iterator[Row]:
    """Meanwhile one caller retrieves, another pauses an ad, and a watcher holds the server to its cap."""
    slow = []
    with serving_a_copy(bench, "heavy") as server, servers.peer() as peer, _capped(server):
        peer.wait()
        _retrieve(server)
        _pause(server)
        for case in _cases(bench.ads):
            sent = case.body if isinstance(case.body, bytes) else orjson.dumps(case.body)
            row = _beside_others(bench, server, case, sent)
            if max(row["worst retrieval s"], row["worst pause s"]) >= _LONGEST_WAIT:
                slow.append(case.name)
            yield row | (_beside_a_parse(server, peer, case, sent) if row["status"] >= 400 else {})
    if slow:
        raise RuntimeError(f"another caller waited {_LONGEST_WAIT:g} s or more during: {'; '.join(slow)}")


@contextlib.contextmanager
def _capped(server: Server) -> Iterator[None]:
    """It kills the server once its processes' peak resident sizes add up to more than the cap.

    The kernel keeps those peaks, so none is missed between two looks. They count shared pages in each process, and
    need not coincide, so this is stricter than a control group's limit, and needs no privilege.
    """
    processes = server.processes()

    def look() -> None:
        if (peak := server.peak_mib(processes)) > _CAP_MIB:
            server.kill()
            raise MemoryError(f"the server took {peak:,.0f} MiB, and was killed: its cap is {_CAP_MIB:,}")

    with meanwhile(look, _MEMORY_SECONDS):
        yield
    look()
    if server.processes() != processes:
        raise RuntimeError("a process of the server was started or replaced, so its memory was not watched")


def _retrieve(server: Server) -> None:
    server.call("POST", RETRIEVE, b'{"k": 1}')


def _pause(server: Server) -> None:
    server.call("PATCH", f"{_ADS}/1", b'{"status": "paused"}')


def _beside_others(bench: Bench, server: Server, case: _Case, sent: bytes) -> dict[str, Any]:
    with (
        meanwhile(lambda: _retrieve(server), 0.02) as retrievals,
        meanwhile(lambda: _pause(server), 0.05) as pauses,
    ):
        headers = server.headers if case.by_admin else {}
        answers = bench.pool.submit(_send_all, server.port, headers, case._replace(body=sent)).result()
    return {
        "call": case.name,
        "MB": len(sent) / 1e6,
        "status": min(status for status, _ in answers),
        "seconds": min(seconds for _, seconds in answers),
        "worst retrieval s": max(retrievals),
        "worst pause s": max(pauses),
        "summed peaks MiB": server.peak_mib(server.processes()),
    }


def _send_all(port: int, headers: dict[str, str], case: _Case) -> list[tuple[int, float]]:
    """Each answer's status and seconds. In another process, so that the callers who are timed keep their GIL."""
    with (
        httpx.Client(base_url=f"http://127.0.0.1:{port}", headers=headers, timeout=900, trust_env=False) as client,
        ThreadPoolExecutor(case.callers) as callers,
    ):
        answers = callers.map(lambda _: client.request(case.method, case.path, content=case.body), range(case.repeats))
        return [(answer.status_code, answer.elapsed.total_seconds()) for answer in answers]


def _beside_a_parse(server: Server, peer: Server, case: _Case, sent: bytes) -> dict[str, float]:
    """With no other caller, in turns with a route that only reads the body and parses it with orjson."""
    refusals, parses = [], []
    for _ in range(_REFUSALS):
        refusals.append(server.post(case.path, sent, method=case.method).elapsed.total_seconds())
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
    yield _Case("1.3M fields of a stored user", "/admin/users/u0", keys, repeats=4, callers=4, method="PATCH")
    yield _Case("1.3M keys in a filter", RETRIEVE, {"filter": {"all": [{"not": keys}]}})
    yield _Case("5M empty lists as events", "/v1/events", b'{"events": [%b[]]}' % (b"[]," * 5_000_000))
    yield _Case("8M numbers in an ad's field", _ADS, {"ads": [{"id": "1", "fields": {"n": [0] * 8_000_000}}]})
    yield _Case("32,000 lists of 60 lists", RETRIEVE, {"exclude": [[[]] * 60] * 32_000})
    yield _Case("10,000 candidates", RECOMMEND, {"k": 10_000, "per_advertiser": 2})
    yield _Case("10,000 rows and clicks", _SCORE, {"user": {"history": history}, "rows": records})
    yield _Case(
        "30 rows with lists as text", _SCORE, {"rows": [{"history": repr([None, *map(str, range(55_000))])}] * 30}
    )
    yield _Case("5,000 bid clauses", RETRIEVE, {"filter": {"any": clauses}})
    yield _Case("10,000 times in words", RECOMMEND, {"user": {"history": in_words}})
    yield _Case("a list of a million values", "/admin/users", {"users": [{"id": "u0", "user0": [*range(10**6)]}]})
    yield _Case("100,000 new ads", _ADS, new_ads(100_000, 400))
    yield _Case("70,000 new ads", _ADS, new_ads(70_000, 0))
    for count, note in ((5_000, 1_000), (5_000, 1), (5_000, 2), (4_000, 0)):
        yield _Case(f"{count:,} new ads", _ADS, new_ads(count, note))
    yield _Case("one edit, after those 19,000", _ADS, {"ads": [{"id": "2", "fields": {"note": "x"}}]})
