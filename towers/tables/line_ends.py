"""A text file that is still being written, or was cut short, shows it only by its last line."""

import re
from collections.abc import Mapping


class LineEnds:
    """For a source that is read again and again: holds back an unterminated last line where there used to be none."""

    def __init__(self, before: Mapping[str, bool]) -> None:
        """`before` is the `terminated` of the last reading. A new file is expected to end as all of those did."""
        self.terminated: dict[str, bool] = {}  # for each text file, whether it is known to end with a line end
        self.held: dict[str, str] = {}  # the last lines that were left out
        self.taken: dict[str, str] = {}  # those that were read although they have no line end
        self._before = before

    def holds_back(self, name: str, head: str, line: str) -> bool:
        """Whether to leave out `line`, which follows the last line end of a file that starts with `head`."""
        if re.match(r"\s*(\[\s*[{\]]|\{\s*?\n)", head):
            return False  # one JSON value, which does not parse if it is cut
        expected = self._before.get(name, bool(self._before) and all(self._before.values()))
        self.terminated[name] = expected or not line.strip()
        if line.strip():
            (self.held if expected else self.taken)[name] = line
        return expected
