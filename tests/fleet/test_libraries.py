"""What psycopg does behind a pooler, and s3fs with a store that is busy or refuses."""

import contextlib
import http.client
import http.server
import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import fsspec
import pytest

from index.catalog.users import look_up_users, put_user
from index.errors import LeftBehindError, UnavailableError
from index.sources import ads
from index.storage.bucket import Bucket
from tests.app.servers import build_in_this_process, ok, rebuild, serving
from tests.fleet.services import SERVER, join, needs_services, store_files
from tests.workspaces import build, create, ids_of, job_for, opened, write_ads, write_lines
from towers.schema import User

pytestmark = needs_services


def test_a_fleet_works_behind_pgbouncer_in_transaction_mode(fleet, monkeypatch):
    pooled = os.environ["ADFRAME_DATABASE_URL"].replace(os.environ[SERVER], os.environ["ADFRAME_TEST_PGBOUNCER"])
    monkeypatch.setenv("ADFRAME_DATABASE_URL", pooled)
    build_in_this_process(monkeypatch)

    def work(worker):
        with opened(fleet, fleet={"user_timeout_seconds": 30}) as workspace:
            for turn in range(10):
                write_ads(workspace, [{"id": f"new-{worker}-{turn}-{number}"} for number in range(3)])
                with workspace.database.write() as connection:
                    put_user(connection, f"u{worker}", User({"turn": turn}, [], []))
                for _ in range(10):
                    assert look_up_users(workspace.database, [f"u{worker}"])[f"u{worker}"].fields == {"turn": turn}

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, range(3)))
    with serving(fleet) as client:
        ok(client.patch("/admin/ads/a1", json={"status": "paused"}))
        assert rebuild(client, force=True)["state"] == "succeeded"
        assert len(ids_of(ok(client.post("/v1/retrieve", json={"features": {}, "k": 1_000})))) == 199 + 90


def test_no_transaction_is_open_while_a_source_is_read(variables, tmp_path, monkeypatch):
    """PostgreSQL ends a writer's that has been idle for 30 s, as one would be behind a slow source."""
    query = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND state LIKE 'idle in%'"
    found, read_ads = [], ads.read_ads

    def watched(*arguments):
        for change in read_ads(*arguments):
            with psycopg.connect(variables["ADFRAME_DATABASE_URL"], autocommit=True) as connection:
                found.append(connection.execute(query).fetchone()[0])
            yield change

    psycopg = pytest.importorskip("psycopg")
    join(monkeypatch, variables)
    monkeypatch.setattr(ads, "read_ads", watched)
    create(tmp_path, ads=write_lines(tmp_path / "ads.jsonl", [{"id": "a1"}]))
    with opened(tmp_path) as workspace:
        write_lines(tmp_path / "ads.jsonl", [{"id": "a1"}, {"id": "a2"}])
        job_for(workspace).read_sources()
    assert found == [0, 0, 0]


@contextlib.contextmanager
def store_behind(monkeypatch, intercept):
    """The store, behind a proxy that answers by itself where `intercept(method, path)` gives a status and a body."""
    port = urlsplit(os.environ["AWS_ENDPOINT_URL"]).port

    class Proxy(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def answer(self):
            sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if own := intercept(self.command, self.path):
                status, body = own
                headers = {"Content-Length": len(body)}
            else:
                with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as store:
                    store.request(self.command, self.path, sent, dict(self.headers))
                    given = store.getresponse()
                    status, body, headers = given.status, given.read(), dict(given.headers)
                headers.pop("Transfer-Encoding", None)
            self.send_response_only(status)
            for name, value in (headers | {"Connection": "close"}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

        do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = answer

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as server, monkeypatch.context() as patch:
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        patch.setitem(fsspec.config.conf, "s3", {"endpoint_url": f"http://127.0.0.1:{server.server_port}"})
        try:
            yield
        finally:
            server.shutdown()


def test_a_busy_store_is_asked_again_but_not_for_ever(fleet, tmp_path, monkeypatch):
    statuses, always = {}, threading.Event()

    def busy(*request):
        left = statuses.setdefault(request, [500, 503])
        return (503, b"") if always.is_set() else left and (left.pop(), b"")

    with store_behind(monkeypatch, busy), opened(fleet) as workspace, opened(tmp_path / "other") as other:
        assert other.generations.lease(build(workspace)).manifest.ads == 200
        assert {"PUT", "GET"} <= {method for method, _ in statuses}
        always.set()
        with pytest.raises(UnavailableError, match="store"):
            workspace.generations.check_reachable()


def test_files_that_the_store_does_not_delete_are_reported_and_tried_again(fleet, monkeypatch):
    denied = b"<Error><Key>any</Key><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"

    def refusing(method, path):
        if path.endswith("?delete"):
            return 200, b"<DeleteResult>" + denied + b"</DeleteResult>"
        return method == "DELETE" and (403, denied)

    files, root = store_files()
    with opened(fleet) as workspace:
        unused = build(workspace)
    warnings = []
    with store_behind(monkeypatch, refusing), opened(fleet, build={"keep": 1}) as workspace:
        assert job_for(workspace, warn=warnings.append).build().accepted
    (warning,) = warnings
    assert f"{unused} could not be removed" in warning and "Access Denied" in warning
    assert files.glob(f"{root}/generations/{unused}/*.*")
    with opened(fleet, build={"keep": 1}) as workspace:
        build(workspace)
    assert files.glob(f"{root}/generations/{unused}/*.*") == []


def test_a_silent_store_is_not_waited_for_once_a_folder(monkeypatch):
    names = iter(["first", "second", "third"])
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": f"http://127.0.0.1:{silent.getsockname()[1]}"})
        with pytest.raises(LeftBehindError, match="generations/first could not be removed"):
            Bucket("s3://adframe-tests/silent", None, 0.1).remove("generations", names)
    assert list(names) == ["second", "third"]
