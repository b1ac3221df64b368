"""A file that is cut at any byte gives whole rows only, once it is known to end with a line end."""

import gzip

import pytest

from towers.tables import LineEnds, read_records

ROWS = [{"id": "a", "name": "ਅĀ"}, {"id": "b", "name": "Zoë"}, {"id": "c", "name": "x"}]  # in UTF-16, ਅ holds 0x0a


def read(path, before):
    ends = LineEnds(before)
    return [row for _, row in read_records(path, ends=ends)], ends


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_a_cut_row_is_held_back(tmp_path, encoding, end):
    lines = ["id,name", *(",".join(row.values()) for row in ROWS)]
    (path := tmp_path / "t.csv").write_bytes(whole := "".join(line + end for line in lines).encode(encoding))
    before = read(path, {})[1].terminated
    ended_at = [len((end.join(lines[:count]) + end[0]).encode(encoding)) for count in range(2, 5)]
    for size in range(ended_at[0], len(whole) + 1):
        path.write_bytes(whole[:size])
        rows, ends = read(path, before)
        assert (rows, ends.terminated) == (ROWS[: sum(at <= size for at in ended_at)], before)


def test_a_file_that_never_had_a_last_line_end_is_read_whole(tmp_path):
    (path := tmp_path / "t.csv").write_text("id,name\na,x\nb,y")
    rows, ends = read(path, read(path, {})[1].terminated)
    assert (len(rows), ends.held, list(ends.taken.values())) == (2, {}, ["b,y"])


def test_a_new_packed_part_ends_as_the_others_did_and_a_json_array_needs_no_line_end(tmp_path):
    (tmp_path / "1.csv").write_text("id,name\na,x\n")
    before = read(tmp_path, {})[1].terminated
    (tmp_path / "2.csv.gz").write_bytes(gzip.compress(b"id,name\nb,y\nc,"))
    (tmp_path / "3.json").write_text('[{"id": "d"},\n{"id": "e"}]')
    rows, ends = read(tmp_path, before)
    assert ([row["id"] for row in rows], list(ends.held.values())) == (list("abde"), ["c,"])
