import gc
import os
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from kernels.device import select_device

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=50, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_configure(config):
    if getattr(config.option, "numprocesses", None):  # the workers inherit this, and do not fight over the cores
        os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_collection_finish():
    gc.collect()
    gc.freeze()  # or each full collection, and every swap makes one, would walk all that the imports made
    gc.set_threshold(20_000)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return select_device(request.param)


@pytest.fixture(scope="session")
def reference_data():
    """Data sets that may not be redistributed, and so lie outside the repository."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the reference data sets are not on this machine")
    return folder


@pytest.fixture(scope="session")
def trained_template(tmp_path_factory):
    from app.marketplace import write_marketplace
    from tests import workspaces

    root = tmp_path_factory.mktemp("trained")
    write_marketplace(root / "data", ads=300, users=150, events=6_000)
    workspaces.create(root, ads=root / "data/ads.jsonl", users=root / "data/users.csv", events=root / "data/events.csv")
    with workspaces.opened(root, training={"epochs": 2, "dim": 16}) as workspace:
        workspaces.job_for(workspace).train()
        workspaces.build(workspace)
    return root


@pytest.fixture
def trained(trained_template, tmp_path):
    """A workspace of a small simulated market, trained and built, for this test alone."""
    return shutil.copytree(trained_template, tmp_path / "trained")
