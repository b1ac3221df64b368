"""Rules in both directions: ads' targeting tested against users, and a request's filter tested against ads."""

from index.rules.language import MAX_DEPTH, check_rule, failing_clause, passes

__all__ = ["MAX_DEPTH", "check_rule", "failing_clause", "passes"]
