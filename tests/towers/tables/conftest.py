import pytest

from towers.tables import ReadOptions, read_table


@pytest.fixture
def save(tmp_path):
    def save(content, name="t.csv"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


@pytest.fixture
def read(save):
    """The columns of a file with this content."""
    return lambda content, name="t.csv", **options: read_table(save(content, name), ReadOptions(**options)).to_pydict()


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr("towers.tables.decoding.BLOCK_BYTES", 64)
