"""The checks between a build and its activation. To add one, write a function and list it in `GATES`."""

from collections.abc import Callable
from dataclasses import dataclass

from index.config import Gates
from index.generation.manifest import GateResult, Manifest


@dataclass(frozen=True)
class Candidate:
    new: Manifest
    active: Manifest | None
    overlap: float | None  # the share of the active generation's answers to the probes that the new one repeats
    limits: Gates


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


def auc(candidate: Candidate) -> Verdict:
    if (figures := _training_figures(candidate, "auc")) is None:
        return None
    (new, old), most = figures, candidate.limits.max_auc_drop
    return old - new <= most, f"validation AUC is {new:.4f}, against {old:.4f} before (gates.max_auc_drop is {most})"


def calibration(candidate: Candidate) -> Verdict:
    if (figures := _training_figures(candidate, "calibration")) is None:
        return None
    (new, old), most = figures, candidate.limits.max_calibration_shift
    return (
        abs(new - 1) - abs(old - 1) <= most,
        f"mean prediction is {new:.3f} of the click rate, against {old:.3f} before "
        f"(gates.max_calibration_shift is {most})",
    )


GATES: tuple[Callable[[Candidate], Verdict], ...] = (ad_count, recall, answers, auc, calibration)


def run_gates(candidate: Candidate) -> list[GateResult]:
    verdicts = ((gate.__name__, gate(candidate)) for gate in GATES)
    return [GateResult(gate=name, passed=verdict[0], detail=verdict[1]) for name, verdict in verdicts if verdict]


def _training_figures(candidate: Candidate, name: str) -> tuple[float, float] | None:
    """A figure of the new and the active `default` ranker, if they are different models and both have it."""
    new, active = candidate.new.recipe, candidate.active and candidate.active.recipe
    if not active or new.rankers.get("default") == active.rankers.get("default"):
        return None
    figures = new.report.get(name), active.report.get(name)
    return None if figures[0] is None or figures[1] is None else (figures[0], figures[1])
