"""How adframe is reached: the HTTP service, the command line and the client."""

__version__ = "0.1.0"
