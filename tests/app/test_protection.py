"""Tokens, limits, overload and health."""

import json
import logging
import socket
import stat
import threading
from concurrent.futures import ThreadPoolExecutor

from prometheus_client.parser import text_string_to_metric_families

from app.engine import loop
from index.engine.replica import Replica
from tests.app.servers import TOKEN, client_of, ok, problem, serving
from tests.workspaces import wait_until

ANY = {"features": {}}


def head_only(client, path, *headers):
    """The status that a request gets before any of its body is sent."""
    with socket.create_connection(("127.0.0.1", client.base_url.port), 30) as connection:
        connection.sendall("\r\n".join([f"POST {path} HTTP/1.1", "Host: test", *headers, "", ""]).encode())
        return int(connection.recv(4096).split()[1])


def test_every_admin_route_needs_the_token_before_its_body_is_read(supplied, caplog):
    caplog.set_level(logging.INFO, "adframe")
    with serving(supplied[0], admin_token=None) as client, client_of(client.base_url.port, "wrong") as stranger:
        file = supplied[0] / "admin_token"
        assert stat.S_IMODE(file.stat().st_mode) == 0o600
        paths = {path: item for path, item in ok(stranger.get("/openapi.json"))["paths"].items() if "admin" in path}
        assert len(paths) >= 10
        for path, methods in paths.items():
            for method in methods:
                problem(stranger.request(method, path), 401, "token")
        assert head_only(client, "/admin/ads", "Content-Length: 1000") == 401
        ok(stranger.post("/v1/retrieve", json=ANY))
        token = file.read_text().strip()
        ok(stranger.delete("/admin/users/private", headers={"Authorization": f"Bearer {token}"}))
    logged = [record.__dict__ for record in caplog.records if record.name.startswith("adframe")]
    assert any(entry.get("path") == "/admin/users/{id}" and entry["status"] == 200 for entry in logged)
    assert not any(secret in repr(logged) for secret in (token, "wrong", "private"))


def test_the_api_token_opens_serving_and_nothing_more(supplied):
    with serving(supplied[0], api_token="api") as admin, client_of(admin.base_url.port, "api") as caller:
        reply = caller.post("/v1/retrieve", json=ANY, headers={"X-Request-ID": "mine-1"})
        assert ok(reply)["request_id"] == reply.headers["x-request-id"] == "mine-1"
        problem(caller.get("/admin/generations"), 401)
        problem(caller.post("/v1/retrieve", json=ANY, headers={"Authorization": "Bearer x"}), 401)
        ok(caller.get("/healthz", headers={"Authorization": "none"}))


def test_a_body_past_the_limit_is_refused_at_once(supplied):
    sent = []

    def endless():
        for _ in range(2000):
            sent.append(1)
            yield b" " * 1024

    with serving(supplied[0], limits={"body_bytes": 10_000}) as client:
        assert head_only(client, "/v1/retrieve", f"Content-Length: {10**12}") == 413
        assert head_only(client, "/admin/ads", f"Content-Length: {10**12}", f"Authorization: Bearer {TOKEN}") == 413
        problem(client.post("/v1/retrieve", content=endless()), 413, "10,000")
        ok(client.post("/v1/retrieve", content=json.dumps(ANY).ljust(10_000)))


def test_a_fault_of_the_engine_is_answered_and_the_next_request_is_served(supplied, monkeypatch):
    with serving(supplied[0]) as client:
        with monkeypatch.context() as broken:
            broken.setattr(loop, "Timings", None)
            problem(client.post("/v1/retrieve", json=ANY), 500)
        ok(client.post("/v1/retrieve", json=ANY))


def test_overload_is_refused_without_waiting_and_service_resumes(supplied, blocked):
    entered, release = blocked
    with serving(supplied[0], limits={"queue": 4}) as client, ThreadPoolExecutor(4) as pool:
        admitted = [pool.submit(client.post, "/v1/retrieve", json=ANY)]
        entered.wait(60)
        admitted += [pool.submit(client.post, "/v1/retrieve", json=ANY) for _ in range(3)]
        wait_until(lambda: client.front.dispatcher.unanswered == 4)
        for _ in range(40):
            refused = client.post("/v1/retrieve", json=ANY)
            assert (problem(refused, 503)["code"], refused.headers["retry-after"]) == ("overloaded", "1")
        ok(client.get("/healthz"))
        release.set()
        assert all(len(ok(future.result())["ads"]) == 100 for future in admitted)
        ok(client.post("/v1/retrieve", json=ANY))


def test_a_request_past_its_deadline_is_dropped(supplied, blocked):
    entered, release = blocked
    with serving(supplied[0], limits={"deadline_seconds": 1}) as client, ThreadPoolExecutor(2) as pool:
        first = pool.submit(client.post, "/v1/retrieve", json=ANY)
        entered.wait(60)
        late = pool.submit(client.post, "/v1/retrieve", json=ANY)
        wait_until(lambda: client.front.dispatcher.unanswered == 2)
        threading.Timer(1.1, release.set).start()
        ok(first.result())
        problem(late.result(), 503, "deadline")


def test_health_fails_with_the_device_and_with_the_worker_thread(supplied, monkeypatch):
    def sticky(*_):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    with serving(supplied[0]) as client:
        with monkeypatch.context() as broken:
            broken.setattr(loop, "check_alive", sticky)
            broken.setattr(Replica, "launch", sticky)
            for response in (client.post("/v1/retrieve", json=ANY), client.get("/healthz"), client.get("/readyz")):
                problem(response, 503, "illegal memory access")
        wait_until(lambda: client.get("/healthz").is_success)
        ok(client.post("/v1/retrieve", json=ANY))
        monkeypatch.setattr(threading, "excepthook", lambda _: None)
        monkeypatch.setattr(loop, "check_alive", None)
        wait_until(lambda: not client.get("/healthz").is_success)
        problem(client.get("/healthz"), 503, "thread adframe_batches")


def test_metrics_count_what_happened(market):
    for country in ("DE", "Ruritania", "Ruritania"):
        ok(market.post("/v1/recommend", json={"user": {"country": country}, "k": 2}))
    ok(market.put("/admin/ads/new", json={}))
    samples = [
        sample for family in text_string_to_metric_families(market.get("/metrics").text) for sample in family.samples
    ]

    def value(name, **labels):
        return sum(s.value for s in samples if s.name == f"adframe_{name}" and labels.items() <= s.labels.items())

    assert value("requests_total", route="/v1/recommend", status="200", arm="active") == 3
    assert value("requests_total", route="/admin/ads/{id}") == value("overlay_ads") == 1
    assert value("stage_seconds_count", stage="rank") == value("batch_size_sum") == value("ranked_users_total") == 3
    assert value("unknown_values_total", field="country") == 2
    assert value("recommended_ads_total") == 6
    assert value("generation_age_seconds") > 0
