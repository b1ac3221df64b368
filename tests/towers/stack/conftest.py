import dataclasses

import numpy as np
import pyarrow as pa
import pytest

from tests.towers.logs import SCHEMA, log_of
from towers.options import TrainingOptions
from towers.training.train import train

ADS = 120


def walks(users, seed):
    """Each user steps through the ads by a stride of their own, so only the order of two clicks foretells the next."""
    random = np.random.default_rng(seed)
    starts, strides = random.integers(ADS, size=(users, 1)), random.choice([-7, -1, 1, 7], (users, 1))
    return (starts + strides * np.arange(14)) % ADS


def clicks_log(ads):
    users, steps = np.indices(ads.shape)
    ids = {"user_id": [f"person{n}" for n in users.ravel()], "ad_id": [f"a{n}" for n in ads.ravel()]}
    events = pa.table({**ids, "time": 60.0 * steps.ravel()})
    return log_of(events, ads=ADS, users=len(ads), schema=dataclasses.replace(SCHEMA, label=None))


@pytest.fixture(scope="session")
def walked(device):
    """Trained on clicks alone."""
    return train(clicks_log(walks(500, 0)), options=TrainingOptions(dim=16, epochs=12), device=device)
