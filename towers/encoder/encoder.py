"""All of a model's fields together."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from towers import storage
from towers.encoder.coders import Buckets, Category, Coder, Run, Scale, Vocabulary
from towers.encoder.fitting import NumberSampler, ValueCounter
from towers.encoder.imported import ImportedCategory, ImportedNumber, ImportedSequence
from towers.errors import InputError
from towers.schema import Field

_VERSION = 1
_CODERS: tuple[type[Coder], ...] = (Category, Run, Scale, Buckets, ImportedCategory, ImportedNumber, ImportedSequence)


class Encoded(NamedTuple):
    ids: np.ndarray  # int32 [n, W]
    numbers: np.ndarray  # float32 [n, M]


@dataclass(frozen=True)
class FieldLayout:
    """Where a field lies: in `columns` of the numbers if `size` is 0, and otherwise of the ids."""

    field: Field
    columns: slice
    size: int  # rows of its table, the padding and the unknown value included
    coder: Coder

    @property
    def width(self) -> int:
        return self.coder.width

    @property
    def vocabulary(self) -> pa.Array:
        """The text of each id, and null for those that have none, such as the padding and the unknown value."""
        if self.coder.vocabulary is None:
            return pa.nulls(self.size, pa.large_string())
        table, places = self.coder.vocabulary.table, np.full(self.size, -1)
        places[table["id"].to_numpy()] = np.arange(len(table))
        return table["value"].combine_chunks().take(pa.array(places, mask=places < 0))


class Encoder:
    """Immutable, and safe to share between threads. Any value gives ids in range and finite numbers."""

    def __init__(self, coders: Iterable[Coder]) -> None:
        self.coders = tuple(coders)
        self.fields = tuple(dict.fromkeys(coder.field for coder in self.coders))
        places, taken = [], [0, 0]
        for coder in self.coders:
            first = taken[coder.size == 0]
            taken[coder.size == 0] += coder.width
            places.append(FieldLayout(coder.field, slice(first, first + coder.width), coder.size, coder))
        self.places = tuple(places)  # one for each coder
        self.layout = {place.field.name: place for place in places}  # a bucketed number is listed as its number
        self.id_width, self.number_width = taken
        self._id_steps = [(coder.source, coder.encode_value) for coder in self.coders if coder.size]
        self._number_steps = [(coder.source, coder.encode_value) for coder in self.coders if not coder.size]
        owners = [coder for coder in self.coders if coder.size for _ in range(coder.width)]
        self._column_names = [coder.field.name for coder in owners]
        self._unknown_ids = np.array([-1 if coder.unknown is None else coder.unknown for coder in owners], np.int32)

    @classmethod
    def fit(
        cls,
        fields: Sequence[Field],
        batches: Iterable[pa.Table],
        *,
        min_count: int = 1,
        max_vocabulary: int = 500_000,
        max_width: int = 50,
        buckets: int = 0,
        learn_missing: bool = False,
    ) -> "Encoder":
        """Learn vocabularies and scales in one pass.

        A field keeps its `max_vocabulary` commonest values among those seen `min_count` times, and the rest are
        unknown. With `buckets`, a number also gives the id of its range. A missing category is padding, or with
        `learn_missing` has an id of its own if the batches hold such rows.
        """
        learners = [
            NumberSampler(field) if field.type == "numeric" else ValueCounter(field, max_vocabulary, max_width)
            for field in fields
        ]
        for batch in batches:
            for field, learner in zip(fields, learners, strict=True):
                learner.add(_column(batch, field.name))
        coders: list[Coder] = []
        for learner in learners:
            if isinstance(learner, ValueCounter):
                coders.append(learner.coder(min_count, learn_missing))
            else:
                coders += [learner.buckets(buckets), learner.scale()] if buckets else [learner.scale()]
        return cls(coders)

    def encode_table(self, table: pa.Table) -> Encoded:
        """Columns may have any type, and an absent one is all missing."""
        rows = table.num_rows
        encoded = Encoded(np.empty((rows, self.id_width), np.int32), np.empty((rows, self.number_width), np.float32))
        for place in self.places:
            values = place.coder.encode_column(_column(table, place.coder.source))
            encoded[place.size == 0][:, place.columns] = values.reshape(rows, place.width)
        return encoded

    def encode_records(self, records: Sequence[Mapping[str, Any]]) -> Encoded:
        """What `encode_table` gives, from raw JSON values."""
        ids: list[int] = []
        numbers: list[float] = []
        for record in records:
            get = record.get
            for source, encode in self._id_steps:
                ids += encode(get(source))
            for source, encode in self._number_steps:
                numbers += encode(get(source))
        return Encoded(
            np.array(ids, np.int32).reshape(len(records), self.id_width),
            np.array(numbers, np.float32).reshape(len(records), self.number_width),
        )

    def count_unknown(self, ids: np.ndarray) -> dict[str, int]:
        """How many of each field's values in these encoded rows were unknown. Fields with none are left out."""
        counts: dict[str, int] = {}
        for column in (ids == self._unknown_ids).nonzero()[1].tolist():
            name = self._column_names[column]
            counts[name] = counts.get(name, 0) + 1
        return counts

    def select(self, names: Iterable[str]) -> "Encoder":
        """An encoder of these fields alone, in the order given, that shares the vocabularies."""
        fields = [self.layout[name].field for name in names]
        return Encoder(coder for field in fields for coder in self.coders if coder.field == field)

    def warm(self) -> None:
        """Build the vocabularies' dicts now, which the first record would otherwise wait for."""
        self.encode_records([{}])

    def save(self, folder: Path) -> None:
        """Write `encoder.json` and the vocabularies into a folder that holds no other encoder."""
        folder.mkdir(parents=True, exist_ok=True)
        entries = []
        for number, coder in enumerate(self.coders):
            entry = {item.name: getattr(coder, item.name) for item in dataclasses.fields(coder)}
            if coder.vocabulary is not None:
                storage.write_arrow(folder / f"vocabulary-{number}.arrow", coder.vocabulary.table)
            stored = {"field": dataclasses.asdict(coder.field), "vocabulary": coder.vocabulary is not None}
            entries.append({"kind": coder.kind, **entry, **stored})
        storage.write_document(folder / "encoder.json", "encoder", _VERSION, {"coders": entries})

    @classmethod
    def load(cls, folder: Path) -> "Encoder":
        document = storage.read_document(folder / "encoder.json", "encoder", _VERSION)
        kinds = {coder.kind: coder for coder in _CODERS}
        coders = []
        try:
            for number, entry in enumerate(document["coders"]):
                path = folder / f"vocabulary-{number}.arrow"
                entry["vocabulary"] = Vocabulary(storage.read_arrow(path)) if entry["vocabulary"] else None
                entry["field"] = Field(**entry["field"])
                coders.append(kinds[entry.pop("kind")](**entry))
                if entry["vocabulary"]:
                    ids = entry["vocabulary"].table["id"].to_numpy()
                    if ((ids < 0) | (ids >= entry["size"])).any():
                        raise InputError(f"{path} holds ids outside the table of field {entry['field'].name!r}")
        except (KeyError, TypeError) as error:
            raise InputError(f"{folder / 'encoder.json'} is damaged: {error!r}") from error
        return cls(coders)


def _column(table: pa.Table, name: str) -> pa.Array:
    return table[name] if name in table.column_names else pa.nulls(table.num_rows)
