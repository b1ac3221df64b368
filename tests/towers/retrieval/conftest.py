import numpy as np
import pytest
import torch

from tests.towers.logs import log_of, taste_events
from towers.log.clicks import Joiner, read_clicks
from towers.options import TrainingOptions
from towers.progress import silent
from towers.retrieval.fitting import RetrievalFit, hold_out


@pytest.fixture(scope="session")
def joiner():
    return Joiner(log_of(taste_events()))


@pytest.fixture(scope="session")
def clicks(joiner):
    return read_clicks(joiner, silent)


@pytest.fixture(scope="session")
def fit(joiner, clicks):
    options = TrainingOptions(dim=18, epochs=4, history_length=12)
    users, ends = hold_out(clicks, np.random.default_rng(0))
    return RetrievalFit(joiner, clicks, users, ends, options, torch.device("cpu"), silent)


@pytest.fixture(scope="session")
def model(fit):
    return fit.finish()
