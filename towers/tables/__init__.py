"""Tables as people save them."""

from towers.tables.names import find_column
from towers.tables.options import ReadOptions

__all__ = ["ReadOptions", "find_column"]
