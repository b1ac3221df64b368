import json
import threading

import pytest

from app.cli import main
from index.engine.replica import Replica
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
    entered, release, real = threading.Event(), threading.Event(), Replica.launch

    def held(*arguments):
        entered.set()
        release.wait(60)
        return real(*arguments)

    monkeypatch.setattr(Replica, "launch", held)
    return entered, release


@pytest.fixture
def init(tmp_path, capsys):
    """Returns the ads by id, or the message of a failure."""

    def run(*arguments):
        with pytest.raises(SystemExit) as exit:
            main([str(argument) for argument in arguments])
        printed = capsys.readouterr()
        return (f"{exit.value.code} {printed.err}", None) if exit.value.code else (None, printed.out)

    def init(*flags, **files):
        for source, content in files.items():
            (tmp_path / source).write_bytes(content.encode() if isinstance(content, str) else content)
        failure, _ = run("init", tmp_path / "w", *flags, *(f"--{source}={tmp_path / source}" for source in files))
        return failure or {ad["id"]: ad for ad in map(json.loads, run("ads", "export", tmp_path / "w")[1].splitlines())}

    return init
