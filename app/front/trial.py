"""A front end's part in a trial: it gives each recommendation a cell, and counts the requests of each."""

import threading
import time
from collections import Counter

from index.delivery.trials import add_to_cells, cell_of
from index.lifecycle import Trial
from index.query.messages import KeyColumns, Query, Result
from index.query.users import user_id
from index.workspace import Workspace


class TrialRequests:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._trial: Trial | None = None
        self._unstored: Counter[tuple[int, int]] = Counter()
        self._lock = threading.Lock()

    def count(self, query: Query, result: Result, columns: KeyColumns) -> tuple[int, int] | None:
        """Returns the trial's id and the cell, if either arm could have had the request.

        One that failed or found no ad counts too, since it earned nothing.
        """
        trial = self._trial
        if not trial or result.canary != trial.generation:
            return None
        if query.canary is not None or query.model is not None or query.vector is not None:
            return None
        key = (query.routing_key or user_id(query, columns) or "").strip()
        if (cell := cell_of(trial, key, result.arm == "canary", time.time())) is None:
            return None
        with self._lock:
            self._unstored[trial.id, cell] += 1
        return trial.id, cell

    def follow_trial(self) -> None:
        """Called every second or so, on one thread."""
        self.store()
        self._trial = self._workspace.lifecycle.state().running_trial

    def store(self) -> None:
        with self._lock:
            counts = self._unstored.copy()
        if counts:
            with self._workspace.database.write() as connection:
                add_to_cells(connection, {cell: (count, 0, 0, 0) for cell, count in counts.items()})
            with self._lock:
                self._unstored -= counts
