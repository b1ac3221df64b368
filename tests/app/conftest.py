import threading

import pytest

from app import engine
from index.serving.replica import Replica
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


@pytest.fixture
def blocked(monkeypatch):
    """Holds the engine inside its next batch until `release` is set."""
    entered, release, real = threading.Event(), threading.Event(), Replica.answer

    def held(*arguments):
        entered.set()
        release.wait(60)
        return real(*arguments)

    monkeypatch.setattr(Replica, "answer", held)
    monkeypatch.setattr(engine, "_QUICK_SECONDS", 0)
    return entered, release
