"""When work runs: the schedule, the build subprocess and the history of runs."""
