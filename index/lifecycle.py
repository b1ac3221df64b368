"""Which generation is active, which came before it, the pin and the canary. Every process follows this one record."""

import contextlib
from collections.abc import Callable, Container, Iterator

import sqlalchemy as sa
from pydantic import BaseModel

from index.catalog.database import Database, document_query, get_document, put_document
from index.errors import ConflictError

_DOCUMENT = "lifecycle"
_HISTORY = 100


class Canary(BaseModel):
    generation: str
    share: float


class State(BaseModel):
    active: str | None = None
    history: list[str] = []  # where rollbacks lead, the next one last
    pinned: bool = False
    canary: Canary | None = None
    swaps: int = 0  # both count operators' decisions, so that a build can tell that one was made while it ran
    rollbacks: int = 0

    @property
    def holds_inputs(self) -> bool:
        """Whether scheduled rebuilds keep the active generation's models, vectors and matrix."""
        return self.pinned or self.canary is not None

    @property
    def served(self) -> set[str]:
        return {generation for generation in (self.active, self.canary and self.canary.generation) if generation}

    @property
    def in_use(self) -> set[str]:
        """What retention spares: those served, and the next rollback's."""
        return {*self.served, *self.history[-1:]}

    def previous(self, kept: Container[str]) -> str | None:
        """Where a rollback leads: the latest earlier generation that retention has kept."""
        return next((generation for generation in reversed(self.history) if generation in kept), None)


def read_state(connection: sa.Connection) -> State:
    return State(**get_document(connection, _DOCUMENT) or {})


class Lifecycle:
    def __init__(self, database: Database, check_kept: Callable[[sa.Connection, str], None]) -> None:
        self._database, self._check_kept = database, check_kept
        self._stored = database.prepare(document_query(_DOCUMENT))

    def state(self) -> State:
        rows = self._stored()
        return State.model_validate_json(rows[0][0]) if rows else State()

    def start_with(self, generation: str) -> bool:
        """Make a workspace's first generation active. Returns whether this was the first."""
        with self._change() as state:
            state.active = state.active or generation
            return state.active == generation

    def swap(self, generation: str) -> None:
        with self._change() as state:
            _advance(state, generation)
            state.pinned = False
            state.swaps += 1

    def activate_build(self, generation: str, began: State, *, scheduled: bool) -> None:
        """Activate a rebuild's result, unless an operator decided otherwise since it `began`."""
        with self._change() as state:
            moved = state.swaps != began.swaps or state.holds_inputs != began.holds_inputs
            if state.rollbacks != began.rollbacks or (scheduled and moved):
                raise ConflictError(f"{generation} was built but not activated: an operator acted while it was built")
            if scheduled and state.holds_inputs:
                state.active = generation  # it stands in for the one that it refreshes, so a rollback goes past both
            else:
                _advance(state, generation)
                state.pinned = False

    def roll_back(self, generation: str, seen: State) -> None:
        """Go back to `generation`, which was chosen from the history of `seen`, and pin it."""
        with self._change() as state:
            if (state.active, state.history) != (seen.active, seen.history):
                raise ConflictError(f"the active generation changed to {state.active} during the rollback; try again")
            _retreat(state, generation)
            state.pinned = True
            state.canary = None
            state.rollbacks += 1

    def fall_back(self, damaged: str, generation: str) -> None:
        """Record that `generation` serves because `damaged` cannot be loaded."""
        with self._change() as state:
            if state.active == damaged and generation in state.history:
                _retreat(state, generation)

    def set_canary(self, canary: Canary | None) -> None:
        with self._change() as state:
            if canary and canary.generation == state.active:
                raise ConflictError(f"generation {canary.generation} is the active one; a canary needs another")
            state.canary = canary

    @contextlib.contextmanager
    def _change(self) -> Iterator[State]:
        with self._database.write() as connection:
            state = read_state(connection)
            before = state.served
            yield state
            for generation in state.served - before:
                self._check_kept(connection, generation)
            if state.canary and state.canary.generation == state.active:
                state.canary = None
            put_document(connection, _DOCUMENT, state.model_dump())


def _advance(state: State, generation: str) -> None:
    if state.active not in (None, generation):
        state.history = [*(old for old in state.history if old != generation), state.active][-_HISTORY:]
    state.active = generation


def _retreat(state: State, generation: str) -> None:
    state.history = state.history[: state.history.index(generation)]
    state.active = generation
