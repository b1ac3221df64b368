"""The server's processes: what they share, and what happens when each is killed."""

import json
from contextlib import closing
from pathlib import Path

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from app import supervisor
from benchmarks.service.parts import second_generation
from tests.app.servers import client_of, ok, problem, server_process, traffic
from tests.workspaces import ids_of, wait_until

FIRST = {"features": {"0": 1}, "k": 5, "plan": "exact"}


def processes(server):
    """The latest in each role."""
    return {entry["role"]: entry["pid"] for entry in server.log() if entry["message"] == "started"}


def on_each_front_end(server):
    """A kept connection to each of the two. A request's id starts with its front end's own prefix."""
    clients = {}

    def both():
        fresh = client_of(server.base_url.port)
        prefix = fresh.get("/healthz").headers["x-request-id"].split("-")[0]
        if clients.setdefault(prefix, fresh) is not fresh:
            fresh.close()
        return len(clients) == 2

    wait_until(both)
    return clients.values()


def retrievals_counted(client):
    samples = (one for family in text_string_to_metric_families(client.get("/metrics").text) for one in family.samples)
    return sum(s.value for s in samples if s.name == "adframe_requests_total" and s.labels["route"] == "/v1/retrieve")


def answered(server):
    try:
        return server.post("/v1/retrieve", json=FIRST).is_success
    except httpx.TransportError:
        return False


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_the_front_ends_leave_cores_for_the_engine(monkeypatch):
    for cores, workers in ((1, 1), (2, 1), (4, 2), (16, 10), (128, 12)):
        monkeypatch.setattr(supervisor.os, "sched_getaffinity", lambda _, cores=cores: range(cores))
        assert supervisor.default_workers() == workers


def test_any_process_may_be_killed_and_no_acknowledged_pause_is_lost(supplied, device):
    paused = set()

    def pause_the_best(admin, callers):
        best = ids_of(ok(admin.post("/v1/retrieve", json=FIRST)))[0]
        ok(admin.patch(f"/admin/ads/{best}", json={"status": "paused"}))
        paused.add(best)
        for caller in callers:
            assert paused.isdisjoint(ids_of(ok(caller.post("/v1/retrieve", json=FIRST))))

    with server_process(supplied[0], "--workers", 2, device=device) as server:
        for role, pid in processes(server).items():
            libraries = Path(f"/proc/{pid}/maps").read_text()
            assert ["libtorch" in libraries, "llvmlite" in libraries] == [role == "the engine"] * 2
        one, other = on_each_front_end(server)
        with closing(one), closing(other):
            for _ in range(10):
                pause_the_best(one, [other, one])
            wait_until(lambda: retrievals_counted(one) == retrievals_counted(other) == 30)

        second = second_generation(supplied[0])
        ok(server.post("/admin/swap", json={"generation": second}))
        for role in ("front end 1", "the engine"):
            counted, pid = retrievals_counted(server), processes(server)[role]
            with traffic(server, "/v1/retrieve", FIRST) as responses:
                psutil.Process(pid).kill()
                if role == "the engine":
                    wait_until(lambda: server.get("/healthz").status_code == 503)
                    problem(server.post("/v1/retrieve", json=FIRST), 503, "engine")
                    problem(server.patch("/admin/ads/a0", json={"status": "paused"}), 503, "the change is stored")
                    assert retrievals_counted(server) > counted
                wait_until(lambda: processes(server)[role] != pid and answered(server))  # noqa: B023
            served = [response for response in responses if response.status_code not in (503, 599)]
            assert served and all(paused.isdisjoint(ids_of(ok(response))) for response in served)
            assert {response.json()["generation"] for response in served} == {second}
            one, other = on_each_front_end(server)
            with closing(one), closing(other):
                wait_until(lambda: all(answered(own) and own.get("/readyz").is_success for own in (one, other)))  # noqa: B023
                pause_the_best(other, [one])
        assert "a0" not in ids_of(ok(server.post("/v1/retrieve", json=FIRST | {"k": 200})))

        children = psutil.Process(server.process.pid).children(recursive=True)
        folder = Path(psutil.Process(processes(server)["the engine"]).environ()["PROMETHEUS_MULTIPROC_DIR"])
        assert folder.parent == Path("/dev/shm")  # a full disk cannot reach it
        assert folder.stat().st_mode & 0o777 == 0o700
        server.process.kill()
        wait_until(lambda: all(map(has_ended, children)), 30)
        assert not folder.exists()
    audited = [json.loads(line)["path"] for line in (supplied[0] / "audit.log").read_text().splitlines()]
    assert {f"/admin/ads/{ad}" for ad in paused} <= set(audited)
