"""The error for input that a user can correct."""


class InputError(ValueError):
    """A file, setting or value is wrong. The message names the place and the cause, and is shown as it is."""
