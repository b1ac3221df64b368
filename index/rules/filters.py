"""A request's filter as passes over the ads. Tests of one field share a pass wherever any one of them is enough."""

from typing import Any, NamedTuple

from index.rules.language import Rule, check_rule, empty_range
from towers.errors import InputError

MAX_PASSES = 64  # at a million ads on one busy core, a pass takes 2 ms, or 13 ms over lists of five values


class AnyOf(NamedTuple):
    """True if a field meets one of its tests, or a member is true; the opposite if it is `negated`.

    De Morgan's laws bring every rule to this. A test of `exists` stands for presence here, whatever it says.
    """

    negated: bool
    tests: dict[str, list[Rule]]  # a pass for each field
    members: list["AnyOf"]

    def opposite(self) -> "AnyOf":
        return AnyOf(not self.negated, self.tests, self.members)

    def passes(self) -> list[tuple[str, list[Rule]]]:
        """Its own and its members'."""
        return [*self.tests.items(), *(each for member in self.members for each in member.passes())]


def check_filter(rule: Any, place: str) -> None:
    """Refuse what `check_rule` does, an empty range, and a filter that would keep other requests waiting."""
    check_rule(rule, place)
    if fault := empty_range(rule, place):
        raise InputError(fault)
    if "field" not in rule and (count := len(merged(rule).passes())) > MAX_PASSES:
        raise InputError(
            f"{place} needs {count:,} passes over the ads, and may take at most {MAX_PASSES}. "
            "Tests of one field share a pass within an any, and so do negated ones within an all"
        )


def merged(rule: Rule) -> AnyOf:
    """Of a rule that has been checked."""
    if "field" in rule:
        return AnyOf(not rule.get("exists", True), {rule["field"]: [rule]}, [])
    if "not" in rule:
        return merged(rule["not"]).opposite()
    if "any" in rule:
        return _any_of([merged(member) for member in rule["any"]])
    return _any_of([merged(member).opposite() for member in rule["all"]]).opposite()


def _any_of(clauses: list[AnyOf]) -> AnyOf:
    whole = AnyOf(False, {}, [])
    for clause in clauses:
        if not clause.negated:
            for field, tests in clause.tests.items():
                whole.tests.setdefault(field, []).extend(tests)
            whole.members.extend(clause.members)
        elif clause.tests or clause.members:
            whole.members.append(clause)
        else:
            return clause  # which is always true
    return whole.members[0] if len(whole.members) == 1 and not whole.tests else whole
