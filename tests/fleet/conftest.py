import pytest

from tests.fleet.services import join, new_fleet
from tests.workspaces import build, create, opened, write_supplied


@pytest.fixture
def variables():
    with new_fleet() as variables:
        yield variables


@pytest.fixture
def fleet(variables, monkeypatch, tmp_path):
    """The folder from which a fleet was made and built. Any empty folder is another machine of it."""
    join(monkeypatch, variables)
    create(tmp_path / "first", **write_supplied(tmp_path / "in")[0])
    with opened(tmp_path / "first") as workspace:
        build(workspace)
    return tmp_path / "first"
