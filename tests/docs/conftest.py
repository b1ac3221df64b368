import shutil

import pytest

from tests.app.servers import build_in_this_process
from tests.docs.reader import Reader


@pytest.fixture
def reader(tmp_path, monkeypatch):
    """A reader in an empty folder."""
    if not (shutil.which("bash") and shutil.which("curl")):
        pytest.skip("the pages' commands need bash and curl")
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("ADFRAME_ADMIN_TOKEN", raising=False)
    monkeypatch.setenv("ADFRAME_DEVICE", "cpu")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    build_in_this_process(monkeypatch)
    with Reader() as reader:
        yield reader
