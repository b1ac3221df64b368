"""The questions that a generation answers, with their limits. The HTTP routes take these as their bodies."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal, NamedTuple, Self

import numpy as np
from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    GetPydanticSchema,
    PlainValidator,
    ValidationError,
    WithJsonSchema,
    model_validator,
)
from pydantic.json_schema import SkipJsonSchema

from index.ads import MAX_DIM, MAX_FEATURES, MAX_MAGNITUDE, check_id, check_time, check_values, show
from index.engine.scanner import MAX_HISTORY, lift
from index.rules.language import check_rule, empty_range
from towers.errors import InputError
from towers.names import Packed, Texts, pack_texts

MAX_K = 10_000
MAX_EXCLUDED = 100_000
DEFAULT_CANDIDATES = 1_000
_USUAL_ADS, _USUAL_BYTES, _USUAL_FILTER_BYTES = 2_000, 1 << 15, 1 << 13
_BID_WEIGHT = "Adds this times ln(bid) to every ad's score."


class SentUser(NamedTuple):
    fields: dict[str, Any]
    history: Sequence[str]
    times: Sequence[float | None]  # None or NaN where an entry has none


class Features(NamedTuple):
    names: Packed
    weights: np.ndarray  # float32


def as_vector(numbers: list[float]) -> np.ndarray:
    return np.array(numbers, np.float32)


def as_features(weights: dict[str, float]) -> Features:
    return Features(pack_texts(weights), as_vector(list(weights.values())))


def check_user(value: Any, place: str = "user") -> SentUser:
    if not isinstance(value, dict):
        raise InputError(f"{place} must be an object of raw fields, not {show(value)}")
    fields = dict(value)
    entries = fields.pop("history", None)
    entries = [] if entries is None else entries
    if not isinstance(entries, list) or len(entries) > MAX_HISTORY:
        raise InputError(f"{place}.history must be a list of at most {MAX_HISTORY} entries, not {show(entries)}")
    return SentUser(check_values(fields, place), *_check_history(entries, place))


def _check_history(entries: list[Any], place: str) -> tuple[list[str], list[float | None]]:
    history, times = [], []
    for number, entry in enumerate(entries):
        if not isinstance(entry, dict) or len(entry) != 1 + ("time" in entry) or "ad" not in entry:
            raise InputError(f'{place}.history[{number}] must be {{"ad": ID}}, with "time" if known, not {show(entry)}')
        history.append(check_id(entry["ad"], f"{place}.history[{number}].ad"))
        times.append(check_time(entry["time"], f"{place}.history[{number}].time") if "time" in entry else None)
    return history, times


def _checked(check: Callable[[Any], Any], schema: dict[str, Any]) -> tuple[Any, ...]:
    return PlainValidator(check), WithJsonSchema(schema)


def _made_from(sent: Any, make: Callable[[Any], Any]) -> GetPydanticSchema:
    return GetPydanticSchema(lambda _, handler: handler(Annotated[sent, AfterValidator(make)]))


def _rule(value: Any) -> dict[str, Any]:
    check_rule(value, "filter")
    if fault := empty_range(value, "filter"):
        raise InputError(fault)
    return value


Id = Annotated[str, *_checked(lambda value: check_id(value, "an id"), {"type": ["string", "integer"]})]
Number = Annotated[float, Field(ge=-MAX_MAGNITUDE, le=MAX_MAGNITUDE, allow_inf_nan=False)]
BidWeight = Annotated[float, Field(ge=0, le=1e6)]
Vector = Annotated[np.ndarray, _made_from(Annotated[list[Number], Field(min_length=1, max_length=MAX_DIM)], as_vector)]
Weights = Annotated[Features, _made_from(Annotated[dict[str, Number], Field(max_length=MAX_FEATURES)], as_features)]
UserBody = Annotated[SentUser, *_checked(check_user, {"type": "object", "description": "Raw fields and `history`."})]
Rule = Annotated[dict[str, Any], *_checked(_rule, {"type": "object", "description": "A rule over the ad's fields."})]
Row = Annotated[dict[str, Any], AfterValidator(lambda row: check_values(row, "a row"))]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class Request(Body):
    user: UserBody | None = None
    model: str | None = Field(default=None, description="The model that `vector` was made for. 409 if another serves.")
    routing_key: Id | None = Field(default=None, description="Picks the canary's arm; the user's id does by default.")
    canary: bool | None = Field(default=None, description="Picks the arm outright.")

    @property
    def ranks(self) -> bool:
        """Whether it needs a ranker."""
        return True

    def is_usual(self, body_bytes: int) -> bool:
        """Whether it takes about as long as most requests do."""
        return False

    @classmethod
    def parse(cls, body: bytes) -> Self:
        """What `model_validate_json` gives, in a fraction of its time."""
        rest, vector, names, weights, ads, times = lift(body)
        if not len(rest):
            return cls.model_validate_json(body)
        try:
            request = cls.model_validate_json(rest.tobytes())
        except ValidationError:
            return cls.model_validate_json(body)  # so that the message counts places in what was sent
        values = vars(request)
        if len(vector):
            values["vector"] = vector
        if len(weights):
            values["features"] = Features(names, weights)
        if len(ads):
            values["user"] = SentUser(values["user"].fields, Texts(ads, len(times)), times)  # type: ignore[arg-type]
        return request


def _example(**body: Any) -> ConfigDict:
    return ConfigDict(json_schema_extra={"examples": [{"user": {"user_id": "u5", "country": "DE"}, **body}]})


class Retrieve(Request):
    model_config = _example(k=5)

    vector: Vector | None = None
    features: Weights | None = Field(default=None, description="Name to weight.")
    k: int = Field(default=100, ge=1, le=MAX_K)
    filter: Rule | None = None
    exclude: list[Id] | None = Field(default=None, max_length=MAX_EXCLUDED)
    plan: Literal["faiss", "exact"] = "faiss"
    fields: list[str] | None = Field(default=None, max_length=1_000, description="The ad fields to return.")
    bid_weight: BidWeight | None = Field(default=0, description=_BID_WEIGHT)

    @property
    def ranks(self) -> bool:
        return False

    def is_usual(self, body_bytes: int) -> bool:
        small = body_bytes <= (_USUAL_FILTER_BYTES if self.filter else _USUAL_BYTES)
        return small and self.searched <= _USUAL_ADS and self.k * len(self.fields or ()) <= _USUAL_ADS

    @property
    def searched(self) -> int:
        """How many ads retrieval must find."""
        return self.k

    def weight_of_bids(self, *, trained: bool) -> float:
        """A `trained` score is a log-probability, so adding ln(bid) picks a ranker's candidates by expected value.

        A caller's own vector and features have no known scale.
        """
        if self.bid_weight is not None:
            return self.bid_weight
        return 1.0 if trained and self.ranks else 0.0


class Recommend(Retrieve):
    k: int = Field(default=10, ge=1, le=MAX_K)
    candidates: int | None = Field(
        default=None, ge=1, le=MAX_K, description="1,000 by default, or `k` if that is more."
    )
    ranker: str | None = None
    per_advertiser: int | None = Field(default=None, ge=1)
    min_value: Number | None = None
    bid_weight: BidWeight | None = Field(
        default=None,
        description=f"{_BID_WEIGHT} By default it is 1 for a recommendation whose score comes from the trained "
        "retrieval model, and otherwise 0.",
    )

    @property
    def ranks(self) -> bool:
        return True

    @property
    def searched(self) -> int:
        return self.candidates or max(DEFAULT_CANDIDATES, self.k)


class Explain(Recommend):
    model_config = _example(ad="a17")

    ad: Id
    k: int = Field(default=100, ge=1, le=MAX_K, description="That of the route explained, by default.")
    route: Literal["retrieve", "recommend"] | None = Field(
        default=None, description="`recommend` by default if the body has a key that only that route takes."
    )
    by_admin: SkipJsonSchema[bool] = False  # the route sets it from the token, and no body can

    @model_validator(mode="after")
    def _settle_route(self) -> Self:
        if "by_admin" in self.model_fields_set:
            raise InputError("by_admin: unknown key")
        ranking = self.model_fields_set & {"candidates", "ranker", "per_advertiser", "min_value"}
        self.route = self.route or ("recommend" if ranking else "retrieve")
        if self.route == "recommend" and "k" not in self.model_fields_set:
            self.k = Recommend.model_fields["k"].default
        return self

    @property
    def ranks(self) -> bool:
        return self.route == "recommend"

    def is_usual(self, body_bytes: int) -> bool:
        return False

    @property
    def searched(self) -> int:
        return super().searched if self.ranks else self.k


class Score(Request):
    model_config = _example(ads=["a17"])

    ads: list[Id] | None = Field(default=None, max_length=MAX_K)
    rows: list[Row] | None = Field(default=None, max_length=MAX_K, description="Raw fields, laid over those of `user`.")
    ranker: str | None = None

    @model_validator(mode="after")
    def _one_form(self) -> Self:
        if (self.ads is None) == (self.rows is None):
            raise InputError("send either ads (ids, with user) or rows (raw fields)")
        return self
