import numpy as np
import pytest

from towers.retrieval.neighbours import AHEAD, BACKWARD, BEHIND, FOLDS, NEIGHBOURS, SHRINK, find_neighbours

ADS = 300


@pytest.mark.parametrize("fold", [None, 0, FOLDS - 1])
def test_each_table_holds_the_best_of_a_plain_count_without_its_fold(clicks, fold):
    sums, counts = np.zeros((ADS, ADS)), np.zeros(ADS)
    for user, ads in enumerate(np.split(clicks.ads, clicks.offsets[1:-1])):
        for place, ad in enumerate(ads if user % FOLDS != fold else []):
            counts[ad] += 1
            for distance, later in enumerate(ads[place + 1 :]):
                sums[ad, later] += max(0, 1 - distance / AHEAD)
                sums[later, ad] += BACKWARD * max(0, 1 - distance / BEHIND)
    expected = sums / np.sqrt(np.outer(counts + SHRINK, counts + SHRINK))
    table = find_neighbours(clicks, ADS)[fold is not None]
    for ad, row in enumerate(expected):
        span = slice(*table.offsets[(fold or 0) * ADS + ad :][:2])
        np.testing.assert_allclose(table.weights[span], np.sort(row[row > 0])[::-1][:NEIGHBOURS], rtol=1e-5)
        np.testing.assert_allclose(table.weights[span], row[table.ads[span]], rtol=1e-5)
