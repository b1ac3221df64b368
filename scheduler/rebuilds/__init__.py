"""The schedule, the queue of rebuilds, and the subprocess that builds."""
