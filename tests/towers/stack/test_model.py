import numpy as np
import pyarrow as pa
import pytest
import torch

from index.engine.rankers import compile_ranker
from tests.towers.logs import ads_table
from tests.towers.stack.conftest import ADS, clicks_log, walks
from towers.errors import InputError
from towers.options import TrainingOptions
from towers.retrieval.quality import full_scores
from towers.schema import User
from towers.stack import load_any
from towers.stack.scorer import RETRIEVAL
from towers.training.train import train

TABLE = pa.concat_tables([ads_table(ADS + 5), pa.table({"ad_id": ["bare"]})], promote_options="default")


def users_of(histories):
    return [User({"country": "c1"}, [f"a{n}" for n in own], 60.0 * np.arange(len(own))) for own in histories]


USERS = [*users_of([[5, 6, 7], [9], range(100), [3, 3, 999, 3]]), User({})]


def both_scores(trained, users, table=TABLE):
    places = np.tile(np.arange(len(table)), (len(users), 1))
    retrieved = full_scores(trained.retrieval.embed_users(users), *trained.retrieval.embed_ads(table))
    return retrieved, trained.ranker.chances(users, trained.ranker.encode_ads(table), places)


def ndcg(scores, wanted):
    ranks = (scores > np.take_along_axis(scores, wanted[:, None], 1)).sum(1)
    return np.mean((ranks < 10) / np.log2(ranks + 2))


def test_ranking_adds_what_only_the_order_of_clicks_tells(walked):
    fresh = walks(300, 1)
    retrieved, ranked = (ndcg(scores, fresh[:, 8]) for scores in both_scores(walked, users_of(fresh[:, :8])))
    assert ranked > 1.03 * retrieved
    assert walked.report["recommend_ndcg_at_10"] > walked.report["retrieve_ndcg_at_10"]


@pytest.mark.parametrize("users", [3, 150])
def test_ranking_keeps_retrieval_s_order_where_it_has_nothing_to_add(users):
    log = clicks_log(np.random.default_rng(users).integers(ADS, size=(users, 1)))
    trained = train(log, options=TrainingOptions(dim=16, epochs=2))
    assert not trained.report["ranker_reorders"]
    for retrieved, ranked in zip(*both_scores(trained, USERS), strict=True):
        assert np.ptp(np.log(ranked / (1 - ranked)) - retrieved) < 1e-3


def test_the_ranker_computes_retrieval_s_score_but_for_a_constant(walked):
    stack, places = walked.ranker, np.tile(np.arange(len(TABLE)), (len(USERS), 1))
    signals = stack.signals(USERS, stack.encode_ads(TABLE), places, stack.retrieval.read(USERS))
    assert np.ptp(signals[..., RETRIEVAL].numpy() - both_scores(walked, USERS)[0], axis=1).max() < 1e-4
    assert [row.nonzero()[:, 0].tolist() for row in signals[..., -1]] == [[5, 6, 7], [9], [*range(100)], [3], []]


@pytest.mark.parametrize("batch", [1, len(USERS)])
def test_the_stored_and_compiled_ranker_equals_the_eager_one(walked, device, tmp_path, batch):
    walked.ranker.save(tmp_path)
    compiled, wanted = compile_ranker(load_any(tmp_path), device), both_scores(walked, USERS[:batch])[1]
    ads = [torch.from_numpy(np.tile(part, (batch, 1))).to(device) for part in compiled.ranker.encode_ads(TABLE)]
    found = compiled.for_users(USERS[:batch], ads)[0].cpu().view(batch, -1)
    np.testing.assert_allclose(found, wanted, rtol=2e-4, atol=1e-12)
    np.testing.assert_allclose(compiled.for_rows(USERS[0], TABLE.to_pylist()), wanted[0], rtol=2e-4, atol=1e-12)
    assert "left to PyTorch 0" in str(compiled._read.plan)
    assert "left to PyTorch 0" in str(compiled._ranking.for_rows.plan)


def test_each_row_may_have_a_user_of_its_own(walked, device):
    rows = [{"ad_id": "a8", "history": history} for history in (["a6", "a7"], '["a10", "a9"]', "a1", None, [])]
    users = [User({}, history) for history in (["a6", "a7"], ["a10", "a9"], ["a1"], [], [])]
    wanted = both_scores(walked, users, pa.table({"ad_id": ["a8"]}))[1][:, 0]
    found = compile_ranker(walked.ranker, device).for_rows(User({}, ["a50"]), rows)
    np.testing.assert_allclose(found, wanted, rtol=2e-4)


@pytest.mark.parametrize("name", ["sequence.safetensors", "weights.safetensors", "retrieval/links.safetensors"])
def test_a_damaged_file_is_named(walked, tmp_path, name):
    walked.ranker.save(tmp_path)
    (tmp_path / name).write_bytes(b"x")
    with pytest.raises(InputError, match=name):
        load_any(tmp_path)
