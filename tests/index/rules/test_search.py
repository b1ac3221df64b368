"""Random targeting and filters, through both plans, against the plain evaluator and float64 scores."""

from random import Random

import numpy as np
import pyarrow as pa

from index.rules.ad_values import AdValues
from index.rules.filter_batch import FilterBatch
from index.rules.filters import compile_filter
from index.search import SearchIndex, build_index
from tests.index.rules.cases import NUMBERS, WORDS, compiled, meets, packed, random_filter, random_rule, random_user
from tests.index.search.brute_force import check_hits, random_matrix, random_queries, true_scores
from towers.users import Profiles

SIZE, KINDS, USERS = 3_001, 150, 6


def test_no_ineligible_ad_is_returned_and_no_answer_is_short(device, tmp_path):
    random, generator = Random(0), np.random.default_rng(0)
    vectors, matrix = generator.standard_normal((SIZE, 8), np.float32), random_matrix(generator, SIZE, 50)
    order = build_index(tmp_path, vectors, matrix, device).order
    index = SearchIndex.load(tmp_path, device)

    rules, cells = [random_rule(random, 4) for _ in range(KINDS)], [None, *map(str, NUMBERS + WORDS)]
    ads = [{"a": random.choice(cells), "tags": random.sample(cells, random.randrange(3))} for _ in range(KINDS)]
    rule_of, ad_of = generator.integers(KINDS, size=(2, SIZE))
    targeting = compiled([rules[number] for number in rule_of], device)
    values = AdValues.build([pa.Table.from_pylist(ads).take(ad_of)], device)

    plans, counts = set(), []
    for live_share in [1, 1, 0.3, 0.01] * 5:
        users, wanted = [random_user(random) for _ in range(USERS)], random_filter(random, 2, ["a", "tags"])
        live, queries = generator.random(SIZE) < live_share, random_queries(generator, USERS, 8, 50)
        eligible = np.array([[meets(rule, user) for rule in rules] for user in users])[:, rule_of]
        eligible &= np.array([meets(wanted, ad) for ad in ads])[ad_of] & live
        counts += eligible.sum(axis=1).tolist()
        mask = values.mask(
            FilterBatch([compile_filter(wanted, "")] * USERS),
            targeting.mask(Profiles.of(users), packed(live, device)),
            None,
        )
        truth = true_scores(vectors[order], matrix[order], queries)
        for plan in ("exact", "faiss"):
            for k in (10, 100):
                hits = index.search(queries, k, plan=plan, mask=mask)
                assert check_hits(hits, k, *truth, eligible) >= (1 if plan == "exact" else 0.95)
                plans.update(hits.plans)
    assert plans == {"exact", "faiss"}
    assert {0, 1, 2} <= set(np.digitize(counts, [1, 100]))  # none eligible, fewer than k, and more
