"""Click probabilities of named ads, eligible or not."""

import numpy as np

from index.ads import Ad
from index.catalog.ads import look_up_ad
from index.engine.generation import Generation
from index.engine.segment import encoded_on
from index.engine.view import View
from index.query.batches import QueryBatch
from kernels.transfer import to_device, to_host
from towers.packed import join_texts


def score_ads(generation: Generation, view: View, batch: QueryBatch, ranker_name: str) -> np.ndarray:
    """A row for each query, which starts with its ads' scores. An ad that the catalogue lacks gets NaN."""
    ranker, lists = generation.rankers[ranker_name], [query.ads or [] for query in batch.queries]
    asked = np.arange(batch.sizes.max()) < batch.sizes[:, None]
    places, scores = np.full(asked.shape, -1), np.full(asked.shape, np.nan)
    places[asked] = view.places(join_texts(lists))
    if (indexed := places >= 0).any():
        encoded = view.layout.encoded(ranker_name, to_device(places, generation.device))
        ctr, _ = ranker.for_users(batch.users, encoded, None, batch.sizes)
        scores[indexed] = to_host([ctr])[0].reshape(asked.shape)[indexed]
    others = asked & ~indexed
    for query in np.flatnonzero(others.any(1)).tolist():
        found = {at: _unindexed(generation, lists[query][at]) for at in np.flatnonzero(others[query]).tolist()}
        if ads := {at: ad for at, ad in found.items() if ad}:
            encoded = encoded_on(generation.device, *generation.drafter.encode(ranker_name, list(ads.values())))
            scores[query, list(ads)] = ranker.for_users([batch.users[query]], encoded)[0].tolist()
    return scores


def _unindexed(generation: Generation, ad_id: str) -> Ad | None:
    """An ad whose latest fields the overlay had no room to encode."""
    overlay = generation.overlay
    return look_up_ad(generation.database, ad_id) if ad_id in overlay.waiting else overlay.changed(ad_id)
