"""What can go wrong above a plain `InputError`. Each class has the stable code that clients see."""

from towers.errors import InputError


class NotFoundError(InputError):
    code = "not_found"


class ConflictError(InputError):
    """The request is well formed, but the workspace's state does not allow it."""

    code = "conflict"


class ModelMismatchError(ConflictError):
    code = "model_mismatch"


class DamagedError(ConflictError):
    """Stored files are missing, changed, or in a format that this release cannot read."""

    code = "damaged"


class RejectedError(ConflictError):
    """A gate stopped a build or a source. The message holds the figures."""

    code = "rejected"


class UnavailableError(RuntimeError):
    """The work cannot be done now, and may succeed if it is tried again."""

    code = "unavailable"


class LeaseLostError(UnavailableError):
    """This process was silent for too long, and another has taken over its work."""


class LeftBehindError(UnavailableError):
    """Files that nothing needs any more could not be removed. The work itself was done."""


def check_format(what: object, found: int, known: int) -> None:
    if found > known:
        raise DamagedError(f"{what} has format {found}, and this release reads up to {known}: upgrade adframe")
