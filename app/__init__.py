"""How adframe is reached: the HTTP service, the command line and the client."""
