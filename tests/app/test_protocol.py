"""The direct way, against FastAPI's own and over bare sockets."""

import contextlib
import http.client
import json
import socket
import threading

from app.http.gate import GateMiddleware
from tests.app.servers import ok, serving
from tests.workspaces import wait_until


def post(k, *headers, version="1.1"):
    body = json.dumps({"features": {}, "k": k})
    lines = [f"POST /v1/retrieve HTTP/{version}", "Host: test", f"Content-Length: {len(body)}", *headers, "", body]
    return "\r\n".join(lines).encode()


@contextlib.contextmanager
def connected(client):
    with socket.create_connection(("127.0.0.1", client.base_url.port), 30) as raw, raw.makefile("rb") as stream:
        raw.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        yield raw, stream


def read(stream):
    """The status, and how many ads came."""
    status, headers = int(stream.readline().split()[1]), http.client.parse_headers(stream)
    return status, len(json.loads(stream.read(int(headers.get("content-length", 0))) or "{}").get("ads", ()))


def test_both_ways_give_the_same_response(market, monkeypatch):
    through_asgi, real = [], GateMiddleware.__call__

    async def noting(self, scope, *rest):
        through_asgi.append(scope["path"])
        await real(self, scope, *rest)

    monkeypatch.setattr(GateMiddleware, "__call__", noting)
    cases = [
        ("retrieve", b'{"user": {"country": "DE"}}', 200),
        ("recommend", b'{"k": 3, "fields": ["advertiser"]}', 200),
        ("score", b'{"ads": ["a1", "gone"]}', 200),
        ("retrieve", b"", 400),
        ("retrieve", b'{"k": 0}', 422),
        ("recommend", b'{"model": "another"}', 409),
    ]
    for route, body, status in cases:
        direct, chunked = (
            market.post(f"/v1/{route}", content=content, headers={"X-Request-ID": "same"})
            for content in (body, iter([body]))
        )
        assert (direct.status_code, chunked.status_code, direct.content) == (status, status, chunked.content)
        assert {**direct.headers, "date": bool(direct.headers["date"])} == {**chunked.headers, "date": True}
    assert through_asgi == [f"/v1/{route}" for route, _, _ in cases]


def test_requests_are_answered_in_order_however_their_bytes_are_cut(supplied):
    health = b"GET /healthz HTTP/1.1\r\nHost: test\r\n\r\n"
    sent = post(1) + post(2) + health + post(0) + post(3) + post(0) + post(0) + post(4)
    with serving(supplied[0]) as client, connected(client) as (raw, stream):
        for step in (len(sent), 1, 7, 90):
            for first in range(0, len(sent), step):
                raw.sendall(sent[first : first + step])
            found = [read(stream) for _ in range(8)]
            assert found == [(200, 1), (200, 2), (200, 0), (422, 0), (200, 3), (422, 0), (422, 0), (200, 4)]
        raw.sendall(post(5, "Expect: 100-continue"))
        assert [read(stream), read(stream)] == [(100, 0), (200, 5)]


def test_a_connection_closes_when_its_caller_asks(supplied):
    with serving(supplied[0]) as client:
        for request in (post(2, "Connection: close"), post(2, version="1.0")):
            with connected(client) as (raw, stream):
                raw.sendall(request)
                assert (read(stream), stream.read()) == ((200, 2), b"")


def test_a_caller_who_leaves_harms_no_other(supplied, blocked, caplog):
    entered, release = blocked
    with serving(supplied[0]) as client, connected(client) as (staying, stream):
        for request in (post(1), post(1), post(1)[:-3]):
            with connected(client) as (raw, _):
                raw.sendall(request)
                entered.wait(60)
        staying.sendall(post(3))
        wait_until(lambda: client.service.engine.depth() == 2)
        release.set()
        assert read(stream) == (200, 3)
        ok(client.get("/healthz"))
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


def test_a_server_that_stops_answers_what_has_begun(supplied, blocked):
    entered, release = blocked
    with contextlib.ExitStack() as stack:
        with serving(supplied[0]) as client:
            raw, stream = stack.enter_context(connected(client))
            raw.sendall(post(2))
            entered.wait(60)
            threading.Timer(0.5, release.set).start()
        assert (read(stream), stream.read()) == ((200, 2), b"")
