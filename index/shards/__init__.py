"""A replica as a group of processes, each of which holds a slice of the ads."""
