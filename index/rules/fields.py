"""Which fields a rule tests."""

from collections.abc import Iterator

from index.rules.language import Rule


def tested_fields(rule: Rule) -> Iterator[str]:
    """Of a rule that has been checked."""
    if "field" in rule:
        yield rule["field"]
    for clause in (rule["not"],) if "not" in rule else rule.get("all") or rule.get("any") or ():
        yield from tested_fields(clause)
