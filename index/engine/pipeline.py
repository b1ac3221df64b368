"""Answering a batch of requests from one generation. Requests that can share a pass over the ads do."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import orjson

from index.engine.auction import choose
from index.engine.candidates import Probabilities, View
from index.engine.eligibility import Audience
from index.engine.explain import explain
from index.engine.generation import Generation
from index.engine.listing import RECOMMENDED, RETRIEVED, Listing
from index.engine.scoring import score
from index.query.requests import Explain, Recommend, Request, Retrieve, Score
from index.query.users import resolve_user, stored_users, user_id
from index.rules.language import tested_fields
from index.search import Hits, Plan
from towers.errors import InputError
from towers.retrieval.model import Readings
from towers.schema import User

Answer = dict[str, Any]
_PARTIAL = (
    "the stored user cannot be read now, so only what was sent is used, and ads that may exclude them are left out"
)


@dataclass
class Tally:
    """What a batch did, for metrics. A device works behind the host, so its time lands in the stage that waits."""

    seconds: Counter[str] = field(default_factory=Counter)
    unknown_values: Counter[str] = field(default_factory=Counter)
    ranked_users: int = 0
    _mark: float = field(default_factory=time.perf_counter)

    def lap(self, stage: str) -> None:
        now = time.perf_counter()
        self.seconds[stage] += now - self._mark  # type: ignore[assignment]
        self._mark = now


def answer_batch(
    generation: Generation, requests: Sequence[Request], tally: Tally | None = None
) -> list[Answer | InputError]:
    """One answer for each request. A request at fault gets its error, and the others are unharmed."""
    return _Batch(generation, requests, tally or Tally()).run()


def answer_json(answer: Answer) -> bytes:
    return orjson.dumps(answer, default=Listing.json)


class _Batch:
    def __init__(self, generation: Generation, requests: Sequence[Request], tally: Tally) -> None:
        self._generation, self._requests, self._tally = generation, requests, tally
        self._results: dict[int, Answer | InputError] = {}
        self._users: dict[int, User] = {}
        self._rankers: dict[int, str] = {}
        self._partial: set[int] = set()  # the requests whose stored user could not be read

    def run(self) -> list[Answer | InputError]:
        self._admit()
        self._tally.lap("users")
        passes: dict[tuple[Plan, int], dict[int, Retrieve]] = defaultdict(dict)
        with self._generation.overlay.lock:
            view = View(self._generation.overlay, time.time())
            for number in self._users:
                request = self._requests[number]
                if isinstance(request, Retrieve):
                    passes[request.plan, request.searched][number] = request
                elif isinstance(request, Score):
                    self._score(view, number, request)
            for (plan, k), group in passes.items():
                self._retrieve(view, group, k, plan)
        return [self._results[number] for number in range(len(self._requests))]

    def _admit(self) -> None:
        generation, ids = self._generation, {}
        for number, request in enumerate(self._requests):
            try:
                generation.check(request)
                if request.ranks:
                    self._rankers[number] = generation.ranker(getattr(request, "ranker", None))[0]
                ids[number] = user_id(request, generation.schema)
            except InputError as error:
                self._results[number] = error.with_traceback(None)  # a traceback would keep the generation alive
        stored = stored_users(generation.database, list(ids.values()))
        if stored is None:
            stored, self._partial = {}, {number for number, key in ids.items() if key is not None}
        for number, key in ids.items():
            try:
                self._users[number] = resolve_user(self._requests[number], stored.get(key or ""), generation.schema)
            except InputError as error:
                self._results[number] = error.with_traceback(None)

    def _score(self, view: View, number: int, request: Score) -> None:
        try:
            scores = score(self._generation, view, request, self._users[number], self._rankers[number])
            self._finish(number, {"calibrated": self._calibrated(number), "scores": scores})
        except InputError as error:
            self._results[number] = InputError(f"rows: {error}")
        self._tally.lap("rank")

    def _retrieve(self, view: View, group: dict[int, Retrieve], k: int, plan: Plan) -> None:
        users = [self._users[number] for number in group]
        queries, readings = self._generation.queries(list(group.values()), users)
        audiences = [
            Audience(self._users[n].fields, r.filter, r.exclude or (), n in self._partial) for n, r in group.items()
        ]
        self._tally.lap("encode")
        found = view.search(queries, audiences, k, plan)
        self._tally.lap("search")
        ctr = self._rank(view, found, list(group), readings)
        candidates = view.read(found, ctr)
        self._tally.lap("rank" if ctr else "search")
        for query, ((number, request), (ran, places, scores, ranked)) in enumerate(
            zip(group.items(), candidates, strict=True)
        ):
            if type(request) is Explain:
                body = explain(self._generation, view, request, queries[query], audiences[query], places, ranked)
            elif type(request) is Recommend and ranked:
                chosen = choose(view, ranked, request)
                ads = _listing(view, request, places[chosen], RECOMMENDED, ranked.figures(chosen))
                body = {"calibrated": self._calibrated(number), "ads": ads}
            else:
                body = {"ads": _listing(view, request, places, RETRIEVED, scores[:, None])}
            self._finish(number, {"plan": ran, **body})
        self._tally.lap("respond")

    def _rank(self, view: View, found: Hits, numbers: Sequence[int], readings: Readings | None) -> Probabilities:
        """Click probabilities for the queries of each ranker. The candidates go to it on the device."""
        by_ranker = defaultdict(list)
        for query, number in enumerate(numbers):
            if number in self._rankers:
                by_ranker[self._rankers[number]].append(query)
        ctr: Probabilities = {}
        for name, queries in by_ranker.items():
            ranker = self._generation.rankers[name]
            every = len(queries) == len(numbers)
            ads = view.encoded(name, found.rows if every else found.rows[queries])
            own = readings if every or readings is None else readings.take(np.array(queries))
            ctr[tuple(queries)], unknown = ranker.for_users([self._users[numbers[q]] for q in queries], ads, own)
            self._tally.unknown_values.update(unknown)
            self._tally.ranked_users += len(queries)
        return ctr

    def _calibrated(self, number: int) -> bool:
        return self._generation.rankers[self._rankers[number]].ranker.calibrated

    def _finish(self, number: int, body: Answer) -> None:
        generation = self._generation
        body = {"generation": generation.id, "model": generation.manifest.recipe.model, **body}
        if warnings := list(self._warnings(number)):
            body["warnings"] = warnings
        self._results[number] = body

    def _warnings(self, number: int) -> Iterator[str]:
        generation, request = self._generation, self._requests[number]
        for name in generation.unused(request.user.fields) if request.user else ():
            yield f"user.{name} was ignored: no model or rule uses it"
        if isinstance(request, Retrieve) and request.filter:
            for name in generation.unheld(set(tested_fields(request.filter))):
                yield f"filter tests the field {name}, which no ad has"
        if number in self._partial:
            yield _PARTIAL


def _listing(view: View, request: Retrieve, places: np.ndarray, names: tuple[str, ...], figures: np.ndarray) -> Listing:
    fields = None if request.fields is None else view.fields(request.fields, places)
    return Listing(view.ids(places), names, figures, fields)
