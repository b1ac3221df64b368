"""How long a pause waits while a million ads and users are read from files into the catalogue."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import orjson

from benchmarks.report import Row
from benchmarks.service import servers
from benchmarks.service.parts import Bench, meanwhile

_FIRST = 1_000
_PAUSED = "paused"  # an ad that is in every file


def imports(bench: Bench) -> Iterator[Row]:
    """The ids come in random order. With `--checkout`, that one is measured in place of this."""
    count = bench.imported
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        ads, users, extra = root / "ads.jsonl", root / "users.jsonl", root / "import.jsonl"

        def command(*arguments: object) -> None:
            words = [sys.executable, "-m", "app", *map(str, arguments)]
            variables = servers.environment(bench.checkout)
            subprocess.run(words, env=variables, cwd=bench.checkout, stdout=subprocess.DEVNULL, check=True)

        _write_ads(ads, _FIRST, bid=1)
        _write_users(users, _FIRST)
        command("init", root, "--ads", ads, "--users", users)
        command("build", root, "--device", bench.device)
        with servers.adframe(root, bench.device, 1, bench.checkout) as server:
            server.wait()
            _write_ads(ads, count, bid=1)
            _write_users(users, count)
            yield _pausing(server, "a rebuild, with new ads and users", lambda: server.rebuild(b'{"force": true}'))
            _write_ads(ads, count, bid=2)
            staged: list[str] = []
            yield _pausing(
                server, "a rebuild that stages new bids", lambda: staged.append(server.rebuild(b'{"activate": false}'))
            )
            swap = orjson.dumps({"generation": staged[0]})
            yield _pausing(server, "the swap that applies them", lambda: server.call("POST", "/admin/swap", swap))
            _write_ads(extra, count // 2, bid=3)
            yield _pausing(
                server,
                "an import of half, which prunes the rest",
                lambda: command("ads", "import", root, extra, "--prune"),
            )


def _pausing(server: servers.Server, name: str, work: Callable[[], object]) -> Row:
    def pause() -> None:
        server.call("PATCH", f"/admin/ads/{_PAUSED}", b'{"status": "paused"}')

    with meanwhile(pause, 0.1) as pauses:
        started = time.monotonic()
        work()
        seconds = time.monotonic() - started
    return {"work": name, "seconds": seconds, "pauses": len(pauses), "worst pause s": max(pauses)}


def _write_ads(path: Path, count: int, bid: float) -> None:
    with path.open("wb") as file:
        file.write(orjson.dumps({"id": _PAUSED, "features": ["f0"]}, option=orjson.OPT_APPEND_NEWLINE))
        for number in np.random.default_rng(0).permutation(count).tolist():
            ad = {
                "id": f"a{number}",
                "bid": bid,
                "campaign": f"c{number % 10_000}",
                "targeting": {"field": "age", "gte": 18 + number % 40},
                "features": [f"f{number % 100}", f"g{number % 999}"],
                "fields": {"brand": f"b{number % 5_000}", "title": f"the title of the ad with the number {number}"},
            }
            file.write(orjson.dumps(ad, option=orjson.OPT_APPEND_NEWLINE))


def _write_users(path: Path, count: int) -> None:
    with path.open("wb") as file:
        for number in np.random.default_rng(1).permutation(count).tolist():
            user = {"user_id": f"u{number}", "age": 18 + number % 60, "city": f"city {number % 1_000}"}
            file.write(orjson.dumps(user, option=orjson.OPT_APPEND_NEWLINE))
