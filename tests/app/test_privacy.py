"""What callers, logs and files may learn of a stored user or of a source's secret."""

import contextlib
import http.server
import logging
import random
import re
import sqlite3
import threading

import aiohttp
import pytest
import sqlalchemy as sa

from app.cli import main
from app.logs import JsonFormatter
from index.catalog import sweeper, tables
from index.catalog.users import erase_user, get_users, put_user
from index.storage.urls import redact
from tests.app.servers import build_in_this_process, client_of, ok, problem, rebuild, serving
from tests.workspaces import create, opened, wait_until, write_supplied
from towers.schema import User

ADULTS_ABROAD = {"all": [{"not": {"field": "country", "in": ["DE"]}}, {"field": "age", "gte": 18}]}


def stored_bytes(root):
    """Of the database and its log. Reading them here ends this process's locks on them, which no other competes for."""
    return b"".join(path.read_bytes() for path in root.glob("*catalog.db*"))


@pytest.mark.parametrize("api_token", [None, "api"])
def test_only_an_admin_learns_a_stored_value_from_an_explanation(trained, api_token):
    with serving(trained, api_token=api_token) as admin, client_of(admin.base_url.port, api_token) as caller:

        def told(client, ad="barred", **user):
            return ok(client.post("/v1/explain", json={"user": user, "ad": ad}))

        ok(admin.put("/admin/ads/barred", json={"targeting": ADULTS_ABROAD}))
        ok(admin.put("/admin/users/child", json={"age": 13, "country": "FR"}))
        ok(admin.put("/admin/users/local", json={"age": 40, "country": "DE"}))
        assert "it is 13" in told(admin, user_id="child")["reasons"][0]["detail"]
        asked = [{"user_id": "child"}, {"user_id": "local"}, {"user_id": "nobody"}, {"user_id": "child", "age": None}]
        (detail,) = {told(caller, **user)["reasons"][0]["detail"] for user in asked}
        assert "admin token" in detail
        assert "it is 12" in told(caller, age=12)["reasons"][0]["detail"]
        assert "it is 12" in told(caller, user_id="local", age=12)["reasons"][0]["detail"]

        best = ok(admin.post("/v1/retrieve", json={"user": {"user_id": "u5"}}))["ads"][0]["id"]
        whole, public = (told(client, best, user_id="u5")["parts"] for client in (admin, caller))
        assert whole["features"] and public == whole | {"features": {}}
        problem(caller.post("/v1/explain", json={"ad": "barred", "by_admin": True}), 422, "unknown key")


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("https://me:pw@host/a.csv?sig=x%2F&b=c, line 3: bad", "https://host/a.csv, line 3: bad"),
        ("403, url='http://token@host:81/a?opaque'", "403, url='http://host:81/a'"),
        ("ftp://me:p/w?#@@host/a: no such file", "ftp://host/a: no such file"),
        ("zip::s3://key:1a/b+c@bucket/a?versionId=1 and gs://b/c?t=2.", "zip::s3://bucket/a and gs://b/c."),
        *((text, text) for text in ("s3://b/part-?.csv", "http://host:80/me@2x.csv", "a@b: is it /c?d=e")),
    ],
)
def test_a_url_loses_its_secrets_and_nothing_else(text, shown):
    assert redact(text) == shown


@pytest.fixture
def signed(tmp_path):
    """Gives the URL of a file of `tmp_path`, with a password and a signature."""

    class Files(http.server.SimpleHTTPRequestHandler):
        def __init__(self, *arguments):
            super().__init__(*arguments, directory=tmp_path)

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Files) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        yield lambda name: f"http://me:hunter2@127.0.0.1:{server.server_port}/{name}?signature=hunter3"
        server.shutdown()


def test_a_sources_secrets_reach_no_error_no_history_and_no_log(tmp_path, signed, monkeypatch, caplog, capsys):
    build_in_this_process(monkeypatch)
    caplog.set_level(logging.INFO, "adframe")
    caplog.handler.setFormatter(JsonFormatter())
    root, users = tmp_path / "workspace", tmp_path / "users.csv"
    (tmp_path / "ads.jsonl").write_text('{"id": "a1", "vector": [1]}\n')
    users.write_text("user_id,age\nu1,3\nu1,4\n")
    with pytest.raises(SystemExit, match="0"):
        main(["init", str(root), "--ads", signed("ads.jsonl"), "--users", signed("users.csv")])
    assert (root / "adframe.toml").stat().st_mode & 0o777 == 0o600
    with pytest.raises(SystemExit, match="0"):
        main(["build", str(root), "--device", "cpu"])
    shown = [capsys.readouterr().err]
    with serving(root) as client:
        for text in ("user_id,age\nu1,3\nu1,4\nu1,5\n", "name,age\nu1,3\n"):
            users.write_text(text)
            shown.append(str(rebuild(client)))
    with pytest.raises(SystemExit) as ended:
        main(["build", str(root), "--device", "cpu"])
    for text in (*shown, str(ended.value), caplog.text, stored_bytes(root).decode("latin-1")):
        assert ("users.csv" in text, "hunter" in text) == (True, False)


def test_vectors_come_from_a_signed_url_however_long_the_download_takes(tmp_path, signed, monkeypatch):
    files = write_supplied(tmp_path / "in")[0]
    monkeypatch.setattr("aiohttp.client.DEFAULT_TIMEOUT", aiohttp.ClientTimeout(total=1e-9))  # in place of 300 s
    urls = {name: signed(f"in/{files[name].name}") for name in ("vectors", "ad_ids")}
    assert "Loaded 200 ads" in create(tmp_path / "workspace", **urls)[-1]


def test_only_its_owner_can_read_a_new_or_an_old_catalogue(tmp_path):
    def modes():
        return [(tmp_path / f"catalog.db{end}").stat().st_mode & 0o777 for end in ("", "-wal", "-shm")]

    create(tmp_path)
    with opened(tmp_path):
        assert modes() == [0o600] * 3
        for given, kept in ((0o644, 0o600), (0o660, 0o660)):
            for path in tmp_path.glob("catalog.db*"):
                path.chmod(given)
            with opened(tmp_path):
                assert modes() == [kept] * 3


@pytest.mark.parametrize("restarts", [False, True])
def test_an_erasure_leaves_the_log_once_a_reader_has_finished(supplied, restarts):
    root = supplied[0]
    with contextlib.closing(sqlite3.connect(root / "catalog.db")) as reader, contextlib.ExitStack() as server:
        client = server.enter_context(serving(root))
        ok(client.put("/admin/users/secret-id", json={"town": "secret-town"}))
        reader.executescript("BEGIN; SELECT count(*) FROM users")
        ok(client.delete("/admin/users/secret-id"))
        if restarts:
            server.close()
        assert b"secret-town" in stored_bytes(root)
        reader.rollback()
        if restarts:
            server.enter_context(serving(root))
        wait_until(lambda: b"secret-" not in stored_bytes(root), 60)


@pytest.mark.parametrize("rows", [500, 2_000])
def test_a_sweep_removes_the_copies_that_sqlite_leaves_in_pages(tmp_path, monkeypatch, rows):
    monkeypatch.setattr(sweeper, "_ROWS", rows)
    create(tmp_path)
    chance, ids = random.Random(0), [f"id-{number:04}" for number in range(2_000)]
    with opened(tmp_path) as workspace:
        database = workspace.database
        with database.write() as connection:
            for longest in (50, 600):
                for key in chance.sample(ids, len(ids)):
                    put_user(connection, key, User({"of": key, "more": "x" * chance.randrange(longest)}, [], []))
            kept = get_users(connection, ids[300:])
            connection.execute(tables.users.delete().where(tables.users.c.id.in_(ids[1:300])))
        erase_user(database, ids[0])
        assert set(re.findall(r"id-\d{4}", stored_bytes(tmp_path).decode("latin-1"))) > set(kept)
        sweeper.Sweeper(database, workspace.lease("sweep"), threading.Event()).sweep()
        assert set(re.findall(r"id-\d{4}", stored_bytes(tmp_path).decode("latin-1"))) == set(kept)
        with database.read() as connection:
            assert get_users(connection, ids) == kept
        assert database.document(sweeper.UNSWEPT) is None


def test_no_checkpoint_starts_while_a_write_commits(tmp_path):
    create(tmp_path)
    with opened(tmp_path) as writer, opened(tmp_path) as other:
        statements = []
        sa.event.listen(other.database._engine, "before_cursor_execute", lambda *given: statements.append(given[2]))
        with writer.database.write() as connection:
            connection.commit()  # SQLite's own lock is free from here, while its automatic checkpoint runs
            assert (other.database.flush_log(), statements) == (False, [])
        assert other.database.flush_log()
