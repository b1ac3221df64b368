import pytest

from tests.app.servers import serving
from tests.workspaces import build, create, opened, write_supplied


@pytest.fixture
def supplied(tmp_path):
    """A built workspace of vectors and a matrix, with the two arrays."""
    files, vectors, matrix = write_supplied(tmp_path / "in")
    create(tmp_path, **files)
    with opened(tmp_path) as workspace:
        build(workspace)
    return tmp_path, vectors, matrix


@pytest.fixture
def market(trained):
    """An admin's client of the trained market, on the CPU."""
    with serving(trained) as client:
        yield client
