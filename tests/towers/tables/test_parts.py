import bz2
import gzip
import io
import lzma
import os
import threading
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from towers.errors import InputError
from towers.tables import find_column, fingerprint, read_batches, read_records, read_table
from towers.tables.parts import list_parts


def parquet(**columns):
    file = io.BytesIO()
    pq.write_table(pa.table(columns), file)
    return file.getvalue()


def zipped(content):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("export/t", content)
        archive.writestr("__MACOSX/._t", "x")
    return file.getvalue()


CONTENTS = {"csv": b"id\n007\n", "jsonl": b'{"id": "007"}\n', "parquet": parquet(id=["007"])}
PACKERS = {
    ("gz", "gzip"): gzip.compress,
    ("bz2", "bz2"): bz2.compress,
    ("xz", "xz"): lzma.compress,
    ("ZIP", "zip"): zipped,
    ("zst", "zstd"): partial(pa.compress, codec="zstd", asbytes=True),
}


@pytest.mark.parametrize(("ending", "compression"), PACKERS)
@pytest.mark.parametrize("content", CONTENTS.values(), ids=CONTENTS)
def test_the_name_or_the_setting_says_how_a_file_is_packed(read, ending, compression, content):
    packed, name = PACKERS[ending, compression](content), f"download.{ending}"
    assert read(packed, name) == read(packed, "download", compression=compression) == {"id": ["007"]}
    assert read(content, name, compression="none") == {"id": ["007"]}
    with pytest.raises(InputError, match=f"{name}: is damaged or cut short"):
        read(packed[:-6], name)
    with pytest.raises(InputError, match=r"read\.compression"):
        read(packed, "download")


def test_no_file_of_an_archive_is_left_out(read):
    with zipfile.ZipFile(file := io.BytesIO(zipped(b"id\n1\n")), "a") as archive:
        archive.writestr("second", b"id\n2\n")
    with pytest.raises(InputError, match="holds 2 files"):
        read(file.getvalue(), "t.zip")


@pytest.fixture
def spark_folder(save, tmp_path):
    save(parquet(id=[1], n=[None]), "log/day=01/city=S%C3%A3o%20Paulo/part-2.snappy.parquet")
    save(parquet(ID=[2], n=[0.5]), "log/day=01/city=S%C3%A3o%20Paulo/part-10.snappy.parquet")
    save(parquet(id=["007"], new=[True]), "log/day=02/city=__HIVE_DEFAULT_PARTITION__/part-0.snappy.parquet")
    for name in ("_SUCCESS", "day=02/.part-0.crc", "_temporary/0/part-0", "README.md"):
        save("x,y\n1,2\n", f"log/{name}")
    save("", "log/day=02/part-1")
    return tmp_path / "log"


@pytest.mark.parametrize("form", ["{}", "{}/", "{}/day=*", "{}/**/*.parquet", "file://{}"])
def test_a_partitioned_folder(spark_folder, form):
    source = form.format(spark_folder)
    assert read_table(source).to_pydict() == {
        "id": ["1", "2", "007"],
        "n": [None, 0.5, None],
        "day": ["01", "01", "02"],
        "city": ["São Paulo", "São Paulo", None],
        "new": [None, None, True],
    }
    assert [len(batch) for batch in read_batches(source, rows=2)] == [2, 1]
    place, record = list(read_records(source))[1]
    assert place.endswith("log/day=01/city=S%C3%A3o%20Paulo/part-10.snappy.parquet, row 1")
    assert record == {"id": 2, "n": 0.5, "day": "01", "city": "São Paulo"}


def test_relative_globs_and_names_that_look_like_globs(save, tmp_path, monkeypatch):
    save("id\n1\n", "ads [1].csv")
    monkeypatch.chdir(tmp_path)
    assert list(read_records("ads [1].csv")) == list(read_records("*.csv")) == [("ads [1].csv, line 2", {"id": "1"})]


@pytest.mark.parametrize(
    ("files", "source", "message"),
    [
        ([], "absent.csv", "absent.csv: no such file"),
        ([], "*.csv", "no file matches"),
        (["d/_SUCCESS"], "d", "holds no files to read"),
        (["d/a.csv", "d/b.csv"], "d", "b.csv: has none of the columns of"),
        (["d/a.csv", "d/_delta_log/0.json"], "d", "Delta"),
    ],
)
def test_a_source_that_is_not_one_table(save, tmp_path, files, source, message):
    for i, name in enumerate(files):
        save(f"column{i}\n1\n", name)
    with pytest.raises(InputError, match=message):
        read_table(tmp_path / source)


def test_a_pipe():
    reader, writer = os.pipe()
    os.write(writer, b"id,day\n1,01/02/2024\n")
    os.close(writer)
    try:
        assert read_table(f"/dev/fd/{reader}").to_pylist() == [{"id": "1", "day": "01/02/2024"}]
    finally:
        os.close(reader)


def test_a_fingerprint_follows_every_part_and_nothing_else(save, tmp_path):
    seen = []
    for content, name in (("1", "a.npy"), ("2", "a.npy"), ("2", "k=v/b.npy")):
        os.utime(save(content, name), (len(seen), len(seen)))
        seen.append(fingerprint(tmp_path))
    save("", "_SUCCESS")
    assert len(set(seen)) == 3
    assert fingerprint(tmp_path) == seen[-1]


@pytest.fixture
def site(tmp_path):
    pytest.importorskip("aiohttp")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_url(save, site):
    for name, content in CONTENTS.items():
        for ending, pack in (("", bytes), (".gz", gzip.compress), (".zip", zipped)):
            save(pack(content), name + ending)
            assert read_table(f"{site}/{name}{ending}?token=secret").to_pydict() == {"id": ["007"]}
    before = fingerprint(f"{site}/jsonl")
    assert fingerprint(f"{site}/jsonl") == before
    os.utime(save(b'{"id": "008"}\n', "jsonl"), (0, 0))
    assert fingerprint(f"{site}/jsonl") != before
    with pytest.raises(InputError, match="absent: the server") as caught:
        read_table(f"{site}/absent?token=secret")
    assert "secret" not in str(caught.value)


def test_a_download_has_no_time_limit_but_silence_has(monkeypatch):
    monkeypatch.setattr("towers.tables.parts._SILENT_SECONDS", 0.5)
    released = threading.Event()

    class Stalling(SimpleHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Length", "100")
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(b"id\n1\n")
                released.wait(30)

        do_HEAD = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Stalling) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        url = f"http://127.0.0.1:{server.server_port}/t.csv"
        try:
            assert list_parts(url)[0].filesystem.client_kwargs["timeout"].total is None
            with pytest.raises(InputError, match=r"t\.csv: .*[Tt]imeout"):
                read_table(url)
        finally:
            released.set()
            server.shutdown()


def test_find_column_prefers_the_exact_name():
    names = ["Ad ID", "ad_id", "user-ID"]
    assert [find_column(names, name) for name in ("ad_id", "adId", "user_id", "id")] == [
        "ad_id",
        "Ad ID",
        "user-ID",
        None,
    ]
