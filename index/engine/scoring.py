"""Click probabilities of named ads, eligible or not, or of raw rows."""

import numpy as np

from index.catalog.ads import look_up_ad
from index.engine.candidates import View
from index.engine.generation import Generation
from index.query.requests import Score
from kernels.transfer import to_device
from towers.schema import User


def score(generation: Generation, view: View, request: Score, user: User, ranker_name: str) -> list[float | None]:
    """An ad that the catalogue lacks gets None."""
    ranker = generation.rankers[ranker_name]
    if request.ads is None:
        return ranker.for_rows(user, request.rows or ()).tolist()
    base = view.overlay.base.eligibility
    places = base.ids.find(request.ads)
    in_base = np.flatnonzero(places >= 0)
    in_base = in_base[base.present[places[in_base]]]
    scores = np.full(len(places), None, object)
    if len(in_base):
        encoded = view.encoded(ranker_name, to_device(places[in_base], generation.device))
        scores[in_base] = ranker.for_users([user], encoded)[0].tolist()
    changed = {}
    for position in np.setdiff1d(np.arange(len(places)), in_base).tolist():
        ad = view.overlay.changed(request.ads[position])
        if request.ads[position] in view.overlay.waiting:
            ad = look_up_ad(generation.database, request.ads[position])
        if ad:
            changed[position] = ad
    if changed:
        encoded = generation.maker.encode(ranker_name, list(changed.values()))
        scores[list(changed)] = ranker.for_users([user], encoded)[0].tolist()
    return scores.tolist()
