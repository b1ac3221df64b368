"""What comes back after an answer, and what it costs: tokens, events, budgets, caps and reports."""
