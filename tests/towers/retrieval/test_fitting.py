import dataclasses

import numpy as np
import pytest
import torch

from kernels.device import CPU
from towers.errors import InputError
from towers.options import TrainingOptions
from towers.progress import silent
from towers.retrieval.fitting import RetrievalFit
from towers.retrieval.quality import full_scores
from towers.schema import User

OPTIONS = TrainingOptions(dim=18, epochs=4, history_length=12)
USERS = [User({}), User({"country": "c1"}, ["a3", "a13", "a23"], [0.0, 3600.0, 7200.0], 9000.0)]
NOBODY = np.empty(0, np.int64)


def cut_in_half(clicks):
    return clicks.before(clicks.users, np.full(len(clicks.users), np.median(clicks.times)), 0)[1]


def scores(model, joiner):
    return full_scores(model.embed_users(USERS), *model.embed_ads(joiner.ads))


def test_later_clicks_reach_only_the_finished_model(joiner, clicks):
    ends = cut_in_half(clicks)
    later = np.arange(len(clicks.ads)) >= ends[clicks.owners()]
    hit = np.setdiff1d(np.arange(len(joiner.ads)), clicks.ads[~later])[0]
    changed = dataclasses.replace(clicks, ads=np.where(later, hit, clicks.ads).astype(np.int32))
    plain, fit = (RetrievalFit(joiner, each, NOBODY, ends, OPTIONS, CPU, silent) for each in (clicks, changed))
    model = fit.finish()
    np.testing.assert_array_equal(scores(fit.unseen, joiner), scores(plain.unseen, joiner))
    assert scores(model, joiner)[0].argmax() == hit != scores(fit.unseen, joiner)[0].argmax()
    assert fit.unseen.inputs.links.reach[hit] == 0
    assert model.inputs.links.reach[hit] == np.count_nonzero(ends < clicks.offsets[1:])


def test_holding_out_every_click_is_refused(joiner, clicks):
    with pytest.raises(InputError, match="no clicks to learn from"):
        RetrievalFit(joiner, clicks, NOBODY, clicks.offsets[:-1], OPTIONS, CPU, silent)


def test_threads_that_prepare_batches_change_no_weight(joiner, clicks, monkeypatch):
    found = []
    for cores in (1, 8):
        monkeypatch.setattr(torch, "get_num_threads", lambda cores=cores: cores)
        fit = RetrievalFit(joiner, clicks, np.arange(50), cut_in_half(clicks), OPTIONS, CPU, silent)
        found.append(scores(fit.finish(), joiner))
    np.testing.assert_array_equal(*found)
