"""Three `adframe serve` and two `adframe builder` processes behind HAProxy. `benchmarks.fleet` has the timings."""

import json
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil

from benchmarks.fleet.cluster import Cluster, Load
from tests.app.servers import REPOSITORY, ok
from tests.fleet.services import needs_services
from tests.workspaces import ids_of, wait_until

pytestmark = needs_services
EVERYTHING = {"features": {}, "k": 10_000, "fields": ["round"]}


def image_is_healthy(image, port):
    """The image's own HEALTHCHECK command."""
    _, *arguments = json.loads(re.search(r"    CMD (.*)", (REPOSITORY / "docker" / image).read_text())[1])
    done = subprocess.run([sys.executable, *arguments], env={"ADFRAME_PORT": str(port)}, capture_output=True)
    return done.returncode == 0


def test_a_fleet_under_load_loses_no_request_no_change_and_no_rebuild(fleet, tmp_path):
    with Cluster(tmp_path, ADFRAME_FLEET__LEASE_SECONDS="3") as cluster:
        replicas, builders = ([cluster.start(role) for _ in range(n)] for role, n in (("serve", 3), ("builder", 2)))
        urls = [node.url() for node in replicas]
        direct, front = [cluster.client(url) for url in urls], cluster.proxy(urls)
        admin = cluster.client(front)

        def answers():
            return [ok(client.post("/v1/retrieve", json=EVERYTHING)) for client in direct]

        def members(role):
            return [one for one in ok(direct[0].get("/admin/replicas"))["replicas"] if one["role"] == role]

        def write(writer):
            for turn in range(15):
                ads = [{"id": f"w{writer}-{turn}", "fields": {"round": turn}}, {"id": f"a{writer}", "bid": turn + 2}]
                ok(direct[writer % 3].post("/admin/ads", json={"ads": ads}))

        assert image_is_healthy("Dockerfile.cpu", direct[0].base_url.port)
        assert image_is_healthy("Dockerfile.gpu", builders[0].url().rpartition(":")[2])
        with Load([cluster.client(front) for _ in range(3)], {"features": {"0": 1}, "k": 5}, pause=0.02) as load:
            ok(admin.patch("/admin/ads/a7", json={"status": "paused"}))
            wait_until(lambda: all("a7" not in ids_of(answer) for answer in answers()), 20)

            with ThreadPoolExecutor(6) as pool:
                list(pool.map(write, range(6)))
            written = {f"w{writer}-{turn}" for writer in range(6) for turn in range(15)}
            expected = written | {f"a{row}" for row in range(200) if row != 7}
            wait_until(lambda: all(set(ids_of(answer)) == expected for answer in answers()), 20)

            wait_until(lambda: len(members("builder")) == 2)
            (leader,) = wait_until(lambda: [one["pid"] for one in members("builder") if one["builds"]])
            victim = next(node.process for node in builders if node.process.pid == leader)
            path = f"/admin/rebuilds/{ok(admin.post('/admin/rebuilds'), 202)['id']}"
            (child,) = wait_until(psutil.Process(leader).children)
            victim.kill()
            replicas[2].process.kill()
            killed_at = time.monotonic()
            assert not image_is_healthy("Dockerfile.cpu", direct.pop().base_url.port)

            run = wait_until(lambda: (found := ok(direct[0].get(path)))["finished_at"] and found, 240)
            assert (run["state"], run["attempt"], run["generation"]) == ("succeeded", 2, "g000002")
            wait_until(lambda: load.answered[-1][1]["generation"] == "g000002")
            wait_until(lambda: [one["generation"] for one in members("replica") if one["alive"]] == ["g000002"] * 2)
        assert load.failures == []
        assert len({answer["request_id"].split("-")[0] for at, answer in load.answered if at < killed_at}) == 3
        assert all(set(ids_of(answer)) == expected for answer in answers())
        assert not child.is_running() or child.status() == psutil.STATUS_ZOMBIE
        assert not any(one["builds"] for one in members("replica"))

        survivor = next(node for node in builders if node.process is not victim)
        metrics = cluster.client(survivor.url()).get("/metrics").text
        assert 'adframe_builds_total{state="succeeded"} 1' in metrics
        assert 'adframe_builds_total{state="failed"} 0' in metrics
        survivor.process.terminate()
        assert survivor.process.wait(60) == 0
        assert survivor.process.pid not in [one["pid"] for one in members("builder")]
