"""A generation in memory, with the changes since, answering requests."""
