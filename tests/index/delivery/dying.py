"""A writer of events that is killed just before its commit, or just after it. It imports little, to start quickly."""

import os
import signal

from index.delivery.ledger import record
from index.workspace import Workspace


def record_and_die(root, config, events, now, commits):
    with Workspace(root, config).database.write() as connection:
        record(connection, events, now, config.training.history_length)
        if commits:
            connection.commit()
        os.kill(os.getpid(), signal.SIGKILL)
