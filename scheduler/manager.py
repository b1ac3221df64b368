"""Firing the schedule and working through the queue of rebuilds, in the one process that holds the lease."""

import logging
import threading
import time
from collections.abc import Callable
from datetime import UTC, datetime

from apscheduler.schedulers.background import BackgroundScheduler
from filelock import FileLock, Timeout
from pydantic import Field

from index.config import Section
from index.errors import ConflictError, DamagedError, UnavailableError
from index.rebuild import inputs_were_rejected, trained_on_latest, up_to_date
from index.serving.replica import Replica
from scheduler.builder import Order, Outcome, build_apart
from scheduler.runs import Run, Runs
from scheduler.schedule import Schedule, ScheduleStore
from towers.errors import InputError

log = logging.getLogger("adframe")
_POLL_SECONDS = 0.2
_OVERLAY_RETRY_SECONDS = 300


class Rebuilds(Section):
    device: str | None = None  # where builds run; the serving device by default
    time_limit_seconds: float = Field(default=4 * 3600, gt=0)
    retries: int = Field(default=3, ge=0)
    retry_seconds: float = Field(default=30, gt=0)  # doubles with each attempt


class Manager:
    """Every serving process has one. Any may queue a run or set the schedule; the lease holder does the work."""

    def __init__(
        self, replica: Replica, schedule: Schedule, settings: Rebuilds, on_finish: Callable[[Run], None]
    ) -> None:
        self._replica, self._workspace, self._settings, self._on_finish = (
            replica,
            replica.workspace,
            settings,
            on_finish,
        )
        self.runs = Runs(self._workspace.database)
        self.schedule = ScheduleStore(self._workspace.database, schedule)
        self._lease = FileLock(self._workspace.root / ".scheduler.lock", blocking=False, thread_local=False)
        self._clock = BackgroundScheduler(timezone=UTC, job_defaults={"coalesce": True, "misfire_grace_time": None})
        self._applied: Schedule | None = None
        self._overlay_asked: tuple[str, float] = ("", 0.0)
        self._stopping = threading.Event()
        self.threads = [
            threading.Thread(target=self._repeat, args=(step,), name=f"adframe{step.__name__}", daemon=True)
            for step in (self._keep_time, self._work)
        ]

    def start(self) -> None:
        self._clock.start()
        for thread in self.threads:
            thread.start()

    def stop(self) -> None:
        self._stopping.set()
        for thread in self.threads:
            thread.join()
        self._clock.shutdown()
        self._lease.release()

    def _repeat(self, step: Callable[[], None]) -> None:
        while not self._stopping.is_set():
            pause = _POLL_SECONDS
            try:
                step()
            except Exception as error:
                log.error("the scheduler will try again: %s", error, exc_info=not isinstance(error, UnavailableError))
                pause = 2
            self._stopping.wait(pause)

    def _keep_time(self) -> None:
        if not self._lease.is_locked:
            try:
                self._lease.acquire()
            except Timeout:
                return
        kept = self.schedule.read()
        if kept.schedule != self._applied:
            self._clock.remove_all_jobs()
            for job, trigger in kept.triggers().items():
                self._clock.add_job(self._fire, trigger, [job], next_run_time=kept.first_run(job, datetime.now(UTC)))
            self._applied = kept.schedule
        self._watch_overlay()

    def _fire(self, job: str) -> None:
        self.runs.add(Run(trigger="schedule", train=job == "train"))
        self.schedule.mark_fired(job)

    def _watch_overlay(self) -> None:
        generation = self._replica.arms.active
        overlay, (asked_for, asked_at) = generation.overlay, self._overlay_asked
        full = len(overlay) >= self._workspace.config.overlay.rebuild_at or overlay.waiting
        if full and (asked_for != generation.id or time.monotonic() > asked_at + _OVERLAY_RETRY_SECONDS):
            self._overlay_asked = (generation.id, time.monotonic())
            self.runs.add(Run(trigger="overlay"))

    def _work(self) -> None:
        if not self._lease.is_locked:
            return
        for run in self.runs.latest(None, "running"):  # no other thread or process runs any
            self._finish(run, Outcome(state="failed", error="the process that ran this rebuild stopped"))
        while not self._stopping.is_set() and (due := self.runs.next_due()):
            due.state, due.started_at = "running", time.time()
            self.runs.save(due)
            try:
                outcome = self._perform(due)
            except Exception as error:
                log.error("rebuild %s: %s", due.id, error, exc_info=not isinstance(error, InputError))
                outcome = Outcome(state="failed", error=str(error))
            self._finish(due, outcome)

    def _perform(self, run: Run) -> Outcome:
        workspace, began = self._workspace, self._workspace.lifecycle.state()
        held = run.automatic and (began.holds_inputs or run.trigger == "overlay")
        train = run.train and not (run.automatic and (held or trained_on_latest(workspace)))
        # Inputs that the gates refused must not stop the ads themselves from being refreshed.
        keep_inputs = held or (run.automatic and not train and inputs_were_rejected(workspace))
        if run.automatic and not train and up_to_date(workspace, keep_inputs=keep_inputs):
            return Outcome(state="skipped")
        order = Order(
            root=workspace.root,
            config=workspace.config,
            device=self._settings.device or str(self._replica.device),
            train=train,
            force=run.force,
            keep_inputs=keep_inputs,
        )
        outcome = build_apart(order, self._settings.time_limit_seconds, self._stopping)
        if outcome.state == "succeeded" and outcome.generation and run.activate:
            try:
                self._replica.activate_build(outcome.generation, began, scheduled=run.automatic)
            except ConflictError as error:
                outcome.state, outcome.error = "failed" if isinstance(error, DamagedError) else "rejected", str(error)
        return outcome

    def _finish(self, run: Run, outcome: Outcome) -> None:
        run = run.model_copy(update={**dict(outcome), "finished_at": time.time()})
        self.runs.save(run)
        self._on_finish(run)
        if run.state != "skipped":
            level = logging.INFO if run.state == "succeeded" else logging.ERROR
            log.log(
                level, "rebuild %s", run.state, extra=run.model_dump(include={"id", "generation", "error", "warnings"})
            )
        if run.state == "failed" and run.automatic and run.attempt <= self._settings.retries:
            due_at = time.time() + self._settings.retry_seconds * 2 ** (run.attempt - 1)
            self.runs.add(Run(trigger=run.trigger, train=run.train, attempt=run.attempt + 1, due_at=due_at))
