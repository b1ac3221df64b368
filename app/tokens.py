"""The admin token of a workspace whose operator has set none."""

import logging
import secrets

from filelock import FileLock

from index.catalog.database import get_document, put_document
from index.storage.files import write_atomically
from index.workspace import Workspace

log = logging.getLogger("adframe")
TOKEN_FILE = "admin_token"
DOCUMENT = "admin_token"


def stored_token(workspace: Workspace) -> str:
    """A fleet agrees on one through its catalogue, and each replica leaves a copy in its own folder."""
    path = workspace.root / TOKEN_FILE
    with FileLock(workspace.root / ".token.lock"):
        found = written_token(workspace)
        token = found or secrets.token_urlsafe(32)
        if workspace.database.remote:
            token = workspace.database.document(DOCUMENT) or _offer(workspace, token)
        if token != found:
            write_atomically(path, token + "\n", mode=0o600)
    log.info("ADFRAME_ADMIN_TOKEN is not set, so the admin token is the one in %s", path)
    return token


def written_token(workspace: Workspace) -> str | None:
    path = workspace.root / TOKEN_FILE
    return (path.read_text().strip() or None) if path.exists() else None


def _offer(workspace: Workspace, token: str) -> str:
    """The first offer wins."""
    with workspace.database.write() as connection:
        token = get_document(connection, DOCUMENT) or token
        put_document(connection, DOCUMENT, token)
    return token
