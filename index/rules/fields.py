"""Which fields a rule tests."""

from index.rules.language import tested_fields

__all__ = ["tested_fields"]
