"""Why an ad was, or was not, returned for a request."""

import re
from collections.abc import Container, Iterator
from typing import Any

import numpy as np
import torch
from pydantic_core import from_json

from index.ads import Ad, iso_time
from index.engine.auction import Columns, Ranked, choose
from index.engine.bits import read_bits
from index.engine.candidates import View
from index.engine.eligibility import NEGATION, Audience
from index.engine.generation import Generation
from index.engine.segment import Query, Segment, join_queries
from index.query.requests import Explain
from index.query.users import user_id
from index.rules.language import Rule, failing_clause, passes, tested_fields, texts_of

Reason = tuple[str, str]


def explain(
    generation: Generation,
    view: View,
    request: Explain,
    query: Query,
    audience: Audience,
    places: np.ndarray,
    ranked: Ranked | None,
) -> dict[str, Any]:
    """`places` are what retrieval found for this request, and `ranked` what the ranker made of them."""
    current = view.overlay.current(request.ad)
    if current is None:
        if request.ad in view.overlay.waiting:
            return _answer(False, [("awaiting_rebuild", "the overlay cannot take this ad; the next rebuild brings it")])
        return _answer(False, [("not_found", f"the catalogue has no ad {request.ad!r}")])
    ad = current[0].stored(current[1])
    shown = _shown_fields(request, generation)
    obstacles = list(_obstacles(ad, generation.schema.ad_id, view, audience, shown))
    if current[0].lacks_fields(audience) and re.search(NEGATION, ad.targeting or ""):
        obstacles.append(
            ("profile_unavailable", "its targeting has a negation, and the stored user cannot be read now")
        )
    segment, row = view.overlay.searched(request.ad)
    place = view.starts[view.segments.index(segment)] + row
    scores, eligible = all_scores(view, query, audience)
    body: dict[str, Any] = {"score": float(scores[place]), "parts": _parts(generation, segment, row, query)}
    if shown is not None and request.vector is None and request.features is None:
        body["parts"]["features"] = {}  # the model chose them from the stored profile and history
    if obstacles:
        return _answer(False, obstacles, **body)
    ahead = (scores > scores[place]) | ((scores == scores[place]) & (torch.arange(len(scores)) < place))
    position = next(iter(np.flatnonzero(places == place).tolist()), None)
    return _answer(True, [], **body) | fate(view, request, position, int((ahead & eligible).sum()), ranked)


def fate(view: Columns, request: Explain, position: int | None, ahead: int, ranked: Ranked | None) -> dict[str, Any]:
    """What became of an eligible ad: it has a `position` among the candidates, or else is behind `ahead` others."""
    if position is None:
        rank, limit = ahead + 1, "k" if ranked is None else "candidates"
        reason = ("outranked", f"its score ranks {rank:,} among the eligible ads, and {limit} is {request.searched:,}")
        if rank <= request.searched:
            reason = ("missed", f"its score ranks {rank:,}, but the faiss plan did not propose it; exact finds it")
        return _verdict([reason], rank=rank)
    if ranked is None:
        return _verdict([], rank=position + 1)
    return _verdict(**_auction(view, request, ranked, position), retrieval_rank=position + 1)


def _answer(eligible: bool, reasons: list[Reason], **details: Any) -> dict[str, Any]:
    return {"eligible": eligible, **_verdict(reasons), "rank": None, "score": None, "parts": {}, **details}


def _verdict(reasons: list[Reason], **details: Any) -> dict[str, Any]:
    listed = [{"code": code, "detail": detail} for code, detail in reasons]
    return {"returned": not reasons, "reasons": listed, **details}


def _shown_fields(request: Explain, generation: Generation) -> set[str] | None:
    """The user's fields whose values this caller may learn, or None for all. It never tells who is stored."""
    if request.by_admin or not request.user or user_id(request, generation.schema) is None:
        return None
    return {name for name, value in request.user.fields.items() if texts_of(value) and value != ""}


def _failed_targeting(rule: Rule, audience: Audience, shown: Container[str] | None) -> str:
    """Which clause failed would tell a stored value, so only the clauses that test nothing else may be named."""
    if shown is None:
        return failing_clause(rule, audience.user)
    hidden = ", ".join(sorted({name for name in tested_fields(rule) if name not in shown}))
    return failing_clause(_without_hidden(rule, shown), audience.user) or (
        f"the user fails its rule, which tests {hidden:.200}; the clause and the stored value need the admin token"
    )


def _without_hidden(rule: Rule, shown: Container[str]) -> Rule:
    if "all" in rule:
        return {"all": [_without_hidden(member, shown) for member in rule["all"]]}
    return rule if all(name in shown for name in tested_fields(rule)) else {"all": []}


def _obstacles(ad: Ad, id_name: str, view: View, audience: Audience, shown: Container[str] | None) -> Iterator[Reason]:
    if ad.status != "active":
        yield "paused", "the ad's status is paused"
    campaign = view.overlay.campaigns.get(ad.campaign or "")
    if campaign and campaign.status != "active":
        yield "campaign_paused", f"its campaign {campaign.id!r} is paused"
    elif campaign and not campaign.bid_multiplier:
        yield "campaign_paused", f"its campaign {campaign.id!r} has a bid_multiplier of 0"
    if ad.starts_at is not None and view.now < ad.starts_at:
        yield "not_started", f"its flight starts at {iso_time(ad.starts_at)} (starts_at)"
    if ad.ends_at is not None and view.now >= ad.ends_at:
        yield "ended", f"its flight ended at {iso_time(ad.ends_at)} (ends_at)"
    if ad.targeting and not passes(rule := from_json(ad.targeting), audience.user):
        yield "targeting", _failed_targeting(rule, audience, shown)
    attributes = {"id": ad.id, id_name: ad.id, "advertiser": ad.advertiser, "campaign": ad.campaign, "bid": ad.bid}
    record = from_json(ad.fields or "{}") | {name: value for name, value in attributes.items() if value is not None}
    if audience.filter and not passes(audience.filter, record):
        yield "filter", failing_clause(audience.filter, record)
    if ad.id in audience.exclude:
        yield "excluded", "the request's exclude names it"


def all_scores(view: View, query: Query, audience: Audience) -> tuple[torch.Tensor, torch.Tensor]:
    scores, eligible, unboosted = [], [], [query._replace(bid_weight=0)]
    joined = join_queries(unboosted)
    for segment in view.segments:
        mask = view.mask(segment, [audience])
        own = segment.index.scores(segment.queries(unboosted, joined))[0]
        scores.append(own + query.bid_weight * segment.eligibility.boost() if query.bid_weight else own)
        eligible.append(read_bits(mask, torch.arange(len(own), device=own.device))[0].bool())
    return torch.cat(scores).cpu(), torch.cat(eligible).cpu()


def _parts(generation: Generation, segment: Segment, row: int, query: Query) -> dict[str, Any]:
    products = query.vector.astype(np.float64) * segment.index.vector(row)
    split = generation.embedder.model.tower_dim if generation.embedder.model else len(products)
    columns, weights = segment.features_of(query)
    places = np.flatnonzero((columns >= 0) & (weights != 0))
    matched = places[segment.index.has_features(row, columns[places])]
    names = [*generation.features.take(query.columns), *query.unknown]
    features = {names[place]: weight for place, weight in zip(matched, weights[matched].tolist(), strict=True)}
    parts = {"towers": float(products[:split].sum()), "ipnn": float(products[split:].sum())}
    if query.bid_weight:
        parts["bid"] = query.bid_weight * float(segment.eligibility.boost()[row])
    by_size = dict(sorted(features.items(), key=lambda feature: -abs(feature[1])))
    return {**parts, "hitmatch": sum(features.values(), 0.0), "features": by_size}


def _auction(view: Columns, request: Explain, ranked: Ranked, position: int) -> dict[str, Any]:
    """The fate of a candidate. Its rank is its place in the answer, or else its place by value."""
    value, chosen = float(ranked.bids[position] * ranked.ctr[position]), choose(view, ranked, request).tolist()
    figures = {"value": value, "ctr": float(ranked.ctr[position]), "bid": float(ranked.bids[position])}
    if position in chosen:
        return {"reasons": [], "rank": chosen.index(position) + 1, **figures}
    rank = ranked.by_value().tolist().index(position) + 1
    if request.min_value is not None and value < request.min_value:
        reason = ("min_value", f"its value {value:.6g} is under min_value {request.min_value:g}")
    elif position not in choose(view, ranked, request.model_copy(update={"k": len(ranked.places)})):
        reason = ("per_advertiser", f"its advertiser has {request.per_advertiser} ads of higher value (per_advertiser)")
    else:
        reason = ("outranked", f"its value ranks {rank:,} among the candidates, and k is {request.k:,}")
    return {"reasons": [reason], "rank": rank, **figures}
