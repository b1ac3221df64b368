"""The checks between a build and its activation. To add one, write a function and list it in `GATES`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from index.config import Gates
from index.generation.comparison import HIT_RATE, NDCG, Comparison, chance
from index.generation.manifest import GateResult, Manifest
from index.generation.replacements import Replacement
from towers.training.funnel import RETRIEVED, SHOWN


@dataclass(frozen=True)
class Candidate:
    new: Manifest
    active: Manifest | None
    overlap: float | None  # the share of the active generation's answers to the probes that the new one repeats
    limits: Gates
    comparison: Comparison | None = None  # of the models, if they differ and there is a log
    replacements: Sequence[Replacement] = ()


Verdict = tuple[bool, str] | None
"""Whether the gate passed and its figures, or None where there is nothing to judge."""


def ad_count(candidate: Candidate) -> Verdict:
    if candidate.active is None:
        return None
    new, old, limits = candidate.new.embedded, candidate.active.embedded, candidate.limits
    return (
        new >= limits.min_ad_share * old or old - new < limits.min_ads,
        f"{new:,} ads have a vector or features, against {old:,} before (gates.min_ad_share is {limits.min_ad_share})",
    )


def recall(candidate: Candidate) -> Verdict:
    measured, floor = candidate.new.search.get("recall"), candidate.new.recall_floor
    if measured is None:
        return None
    return measured >= floor, f"the faiss plan finds {measured:.4f} of exact's answers (build.recall_floor is {floor})"


def answers(candidate: Candidate) -> Verdict:
    if candidate.overlap is None:
        return None
    floor = candidate.limits.min_overlap
    return (
        candidate.overlap >= floor,
        f"{candidate.overlap:.3f} of the answers to the sample queries stay (gates.min_overlap is {floor})",
    )


def events(candidate: Candidate) -> Verdict:
    """New models do not pass for want of a log to judge them on."""
    if candidate.comparison is None:
        return None
    return candidate.comparison.made, candidate.comparison.basis


def retrieval(candidate: Candidate) -> Verdict:
    what = f"the share of clicked ads among retrieval's first {RETRIEVED}"
    return _compare(candidate, HIT_RATE, what, "max_hit_rate_drop", lambda new, old: old - new, relative=True)


def ndcg(candidate: Candidate) -> Verdict:
    what = f"recommend's NDCG@{SHOWN}"
    return _compare(candidate, NDCG, what, "max_ndcg_drop", lambda new, old: old - new, relative=True)


def auc(candidate: Candidate) -> Verdict:
    return _compare(candidate, "auc", "AUC", "max_auc_drop", lambda new, old: old - new)


def logloss(candidate: Candidate) -> Verdict:
    return _compare(candidate, "logloss", "logloss", "max_logloss_rise", lambda new, old: new - old, relative=True)


def calibration(candidate: Candidate) -> Verdict:
    what = "the ratio of predicted to real clicks"
    return _compare(
        candidate, "calibration", what, "max_calibration_shift", lambda new, old: abs(new - 1) - abs(old - 1)
    )


def top_calibration(candidate: Candidate) -> Verdict:
    """Only an excess counts: a model puts the clicks that it has learned first, and so seems to predict too few."""
    what = "on the ads that recommend returns, the ratio of predicted to real clicks"
    return _compare(
        candidate, "recommend_calibration", what, "max_calibration_shift", lambda new, old: new - old.clip(min=1)
    )


def validation_auc(ranker: Replacement, limits: Gates) -> Verdict:
    if not (ranker.new and ranker.old):
        return None
    return (
        ranker.old.auc - ranker.new.auc <= max(limits.max_auc_drop, math.hypot(ranker.new.noise, ranker.old.noise)),
        f"its AUC on its own held-out rows is {ranker.new.auc:.4f}, against {ranker.old.auc:.4f} for the serving "
        f"ranker on its own (gates.max_auc_drop is {limits.max_auc_drop})",
    )


def agreement(ranker: Replacement, limits: Gates) -> Verdict:
    """A ranker that is clearly better may know what the serving one does not, and need only not contradict it."""
    new, old = ranker.new, ranker.old
    if ranker.agreement is None or (order := ranker.agreement.order) is None:
        return None
    floor = limits.min_agreement
    detail = f"its agreement with the serving ranker on made-up rows is {order:.2f} (gates.min_agreement is {floor})"
    if order < floor and new and old and new.auc - old.auc > math.hypot(new.noise, old.noise):
        excused = order > -floor or old.auc - old.noise < 0.5
        return excused, detail + (", but its own AUC is clearly higher" if excused else "")
    return order >= floor, detail


def click_rate(ranker: Replacement, limits: Gates) -> Verdict:
    if ranker.agreement is None:
        return None
    rate, factor = ranker.agreement.rate, limits.max_click_rate_factor
    return (
        1 / factor <= rate <= factor,
        f"on made-up rows it predicts {rate:.2f} times the serving ranker's clicks "
        f"(gates.max_click_rate_factor is {factor})",
    )


GATES: tuple[Callable[[Candidate], Verdict], ...] = (
    *(ad_count, recall, answers),
    *(events, retrieval, ndcg, auc, logloss, calibration, top_calibration),
)
RANKER_GATES = (validation_auc, agreement, click_rate)  # of a replacement that the log cannot judge


def run_gates(candidate: Candidate) -> list[GateResult]:
    """A gate on one ranker has that ranker's name after its own, as in `auc:mine`."""
    verdicts = [(gate.__name__, gate(candidate)) for gate in GATES]
    for ranker in candidate.replacements:
        on_log = replace(candidate, comparison=ranker.on_log)
        verdicts += [(f"{gate.__name__}:{ranker.name}", gate(on_log)) for gate in (events, auc, logloss, calibration)]
        verdicts += [(f"{gate.__name__}:{ranker.name}", gate(ranker, candidate.limits)) for gate in RANKER_GATES]
    return [GateResult(gate=name, passed=verdict[0], detail=verdict[1]) for name, verdict in verdicts if verdict]


def _compare(
    candidate: Candidate,
    figure: str,
    what: str,
    setting: str,
    harm: Callable[[np.ndarray, np.ndarray], np.ndarray],
    *,
    relative: bool = False,
) -> Verdict:
    """Harm fails once it is more than the setting allows, and more than sampling noise explains."""
    if candidate.comparison is None or figure not in candidate.comparison.changes:
        return None
    new, old = candidate.comparison.changes[figure]
    harms, limit = harm(new, old), getattr(candidate.limits, setting)
    allowed = harms[0] <= limit * (old[0] if relative else 1)
    excused = not allowed and harms[0] <= chance(harms)
    detail = f"{what} is {new[0]:.4f}, against {old[0]:.4f} for the active generation (gates.{setting} is {limit})"
    return bool(allowed or excused), detail + (", but the events are too few to rule out chance" if excused else "")
