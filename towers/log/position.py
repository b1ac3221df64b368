"""Where in its list an ad was shown. A log knows that and a request cannot, so it is no input of any model."""

import dataclasses
from collections.abc import Sequence

from towers.schema import Field
from towers.tables import find_column

# Not `pos`, `banner_pos` or `slot`, which are placements that a request knows, and not `rank`, which may be anything's.
_NAMES = (
    "position",
    "ad_position",
    "item_position",
    "list_position",
    "result_position",
    "display_position",
    "impression_position",
)


def is_position(field: Field) -> bool:
    """A user's or an ad's column of such a name, such as a job title, is an ordinary field."""
    single = field.type in ("categorical", "numeric")
    return single and field.role == "context" and find_column(_NAMES, field.name) is not None


def spare_position(fields: Sequence[Field]) -> Field:
    """A position whose name none of `fields` has."""
    taken = [field.name for field in fields]
    return Field(next(name for name in _NAMES if not find_column(taken, name)), "categorical", "context")


def position_fields(fields: Sequence[Field]) -> list[Field]:
    """How the positions among `fields` are read: by value, and a number also by range, which rare values share."""
    found = [field for field in fields if is_position(field)]
    return list(dict.fromkeys([*found, *(dataclasses.replace(field, type="categorical") for field in found)]))
