"""Tables as people save them: CSV, TSV, JSON Lines, Parquet and Excel, from a file, a folder, a glob or a URL."""

from towers.tables.line_ends import LineEnds
from towers.tables.names import find_column
from towers.tables.options import ReadOptions
from towers.tables.parts import fingerprint
from towers.tables.reading import read_batches, read_records, read_table

__all__ = ["LineEnds", "ReadOptions", "find_column", "fingerprint", "read_batches", "read_records", "read_table"]
