"""Sending a scheduled training out as a canary, and promoting or dropping it on what its requests earn."""

import logging
import secrets
import time

from index.delivery.reports import report
from index.delivery.sequential import Look, look
from index.delivery.trials import BUCKETS, LOOKS, bucket_sums, canary_buckets, periods_ended
from index.engine.replica import Replica
from index.errors import ConflictError, NotFoundError
from index.lifecycle import State, Trial
from scheduler.rebuilds.runs import Release, Run, Runs
from scheduler.rebuilds.schedule import Rebuilds
from scheduler.rebuilds.standalone import NoReplica

log = logging.getLogger("adframe")
_RECENT_SECONDS = 86_400  # events flow if there was a click in this time
_WAITING = "no look has been taken yet"


class Judge:
    """It runs on the lease holder's thread, between rebuilds. A verdict is stored before it is acted on."""

    def __init__(self, replica: Replica | NoReplica, runs: Runs, settings: Rebuilds) -> None:
        self._replica, self._runs, self._settings = replica, runs, settings
        self._workspace, self._lifecycle = replica.workspace, replica.workspace.lifecycle
        self._done: tuple[Trial, int] | None = None  # with that many looks due, there is nothing more to do

    def must_try(self, generation: str) -> bool:
        """Whether a scheduled training's generation has new models, and events flow by which to judge them."""
        workspace = self._workspace
        if not (self._settings.canary_share and (active := workspace.active_manifest())):
            return False
        new, old = workspace.generations.manifest(generation).recipe, active.recipe
        if (new.retrieval, new.rankers) == (old.retrieval, old.rankers):
            return False
        return any(row["clicks"] for row in report(workspace.database, [], time.time() - _RECENT_SECONDS, None))

    def begin(self, run: Run, generation: str, began: State) -> None:
        self.step()  # an operator may just have ended the last trial, whose run has yet to say so
        trial = Trial(
            id=secrets.randbits(31),
            run=run.id,
            generation=generation,
            share=canary_buckets(self._settings.canary_share) / BUCKETS,
            started_at=time.time(),
            seconds=self._settings.canary_seconds,
            wait_seconds=self._settings.click_wait_seconds,
        )
        self._lifecycle.start_trial(trial, began)
        run.release = Release(reason=_WAITING)

    def step(self) -> None:
        state = self._lifecycle.state()
        if not (trial := state.trial):
            return
        due = periods_ended(trial, time.time() - trial.wait_seconds)
        if (trial, due) == self._done:
            return
        run = self._runs.get(trial.run)
        release = run.release = run.release or Release(reason=_WAITING)
        if trial.state == "running":
            if not release.verdict and due > release.looks:
                self._look(trial, release, due)
                self._runs.save(run)
            if release.verdict:
                self._act(run, release, trial, state)
        if (latest := self._lifecycle.state().trial) and latest.state != "running":
            self._record(run, release, latest)
        self._done = (trial, due)

    def _look(self, trial: Trial, release: Release, due: int) -> None:
        """Looks that were missed are not made up."""
        last = due == len(LOOKS)
        found = look(bucket_sums(self._workspace.database, trial, due), trial.share, last=last)
        release.looks = due
        release.active = found.active
        release.canary = found.canary
        release.reason = _reason(found, last)
        if last or found.verdict != "undecided":
            release.verdict = found.verdict

    def _act(self, run: Run, release: Release, trial: Trial, state: State) -> None:
        try:
            if self._deserves_promotion(release, trial):
                self._replica.activate_build(trial.generation, state, scheduled=True)
                return
        except (ConflictError, NotFoundError) as error:
            release.reason += f". It could not be promoted: {error}"
            self._runs.save(run)
        self._lifecycle.drop_trial()

    def _deserves_promotion(self, release: Release, trial: Trial) -> bool:
        """Prices and pacing need real click rates, so doubt alone does not hold back the first model that has them."""
        if release.verdict not in ("doubtful", "undecided") or self._settings.undecided == "drop":
            return release.verdict == "better"
        if release.verdict == "undecided":
            return True
        new, active = self._workspace.generations.manifest(trial.generation), self._workspace.active_manifest()
        return bool(new.recipe.report.get("calibrated")) and not (active and active.recipe.report.get("calibrated"))

    def _record(self, run: Run, release: Release, trial: Trial) -> None:
        release.state = trial.state
        if trial.state == "overruled":
            release.reason = "the trial was ended by a canary, a swap, a rollback or an activating rebuild"
        self._runs.save(run)
        self._lifecycle.forget_trial()
        level = logging.WARNING if trial.state == "dropped" else logging.INFO
        details = {"id": run.id, "generation": trial.generation, "reason": release.reason}
        log.log(level, "canary %s", trial.state, extra=details)


def _predictions(found: Look) -> str:
    canary, active = found.canary.calibration, found.active.calibration
    return f"the canary predicts {canary:.2f} times its clicks, and the active arm {active:.2f} times"


def _reason(found: Look, last: bool) -> str:
    canary, active = found.canary, found.active
    if canary.value_per_request is None or active.value_per_request is None:
        return f"too little traffic to tell: {canary.requests:,} requests beside the active arm's {active.requests:,}"
    figures = (
        f"{canary.value_per_request:.4g} a request beside the active arm's {active.value_per_request:.4g}, "
        f"on {canary.clicks:,} and {active.clicks:,} clicks"
    )
    match found.verdict:
        case "better":
            return f"the canary earns more: {figures}"
        case "worse":
            return f"the canary earns less: {figures}"
        case "miscalibrated":
            return f"{_predictions(found)}. It earns {figures}"
        case "doubtful":
            doubt = f"too little traffic to be sure, but the canary looks worse: {figures}"
            return f"{doubt}; {_predictions(found)}" if canary.calibration and active.calibration else doubt
    return f"{'too little traffic to tell the arms apart' if last else 'no clear difference so far'}: {figures}"
