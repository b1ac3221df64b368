import pytest
import torch

from tests.towers.logs import log_of, taste_events
from towers.clicks import Joiner, read_clicks
from towers.options import TrainingOptions
from towers.progress import silent
from towers.retrieval.fitting import fit_retrieval


@pytest.fixture(scope="session")
def joiner():
    return Joiner(log_of(taste_events()))


@pytest.fixture(scope="session")
def clicks(joiner):
    return read_clicks(joiner, silent)


@pytest.fixture(scope="session")
def model(joiner, clicks):
    options = TrainingOptions(dim=18, epochs=4, history_length=12)
    return fit_retrieval(joiner, clicks, options, torch.device("cpu"), silent)[0]
