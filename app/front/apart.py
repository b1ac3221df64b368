"""A process for one call with a very large body, whose parsing alone would hold a front end for seconds."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import TypeVar

from app.settings import Settings, open_workspace
from index.errors import UnavailableError
from index.workspace import Workspace

T = TypeVar("T")


def work_apart(root: Path, settings: Settings, work: Callable[[Workspace, bytes], T], body: bytes) -> T:
    """Its memory is all given back with the answer."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _follow_parent) as process:
        try:
            return process.submit(_open_and_work, root, settings, work, body).result()
        except BrokenProcessPool:
            raise UnavailableError("the process for this call died, so all of it was stored or none") from None


def _open_and_work(root: Path, settings: Settings, work: Callable[[Workspace, bytes], T], body: bytes) -> T:
    with open_workspace(root, settings) as workspace:
        return work(workspace, body)


def _follow_parent() -> None:
    def end_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    for number in (signal.SIGTERM, signal.SIGINT):  # a server that is stopping still answers this call
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=end_with_parent, daemon=True).start()
