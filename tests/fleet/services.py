"""A new database and store on the servers that `.ci/services` starts, and a relay that can take either away."""

import contextlib
import os
import select
import socket
import threading
import uuid
from urllib.parse import urlsplit

import fsspec
import pytest

from benchmarks.fleet.cluster import scratch_database

SERVER = "ADFRAME_TEST_POSTGRES"
needs_services = pytest.mark.skipif(SERVER not in os.environ, reason="needs the servers of .ci/services")


@contextlib.contextmanager
def new_fleet():
    """Yields the two variables that name it."""
    assert urlsplit(os.environ["AWS_ENDPOINT_URL"]).hostname == "127.0.0.1"
    with scratch_database(os.environ[SERVER]) as url:
        yield {"ADFRAME_DATABASE_URL": url, "ADFRAME_STORE_URL": f"s3://adframe-tests/{uuid.uuid4().hex}"}


def join(monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)


def store_files():
    """The store as another client sees it, and its root."""
    return fsspec.url_to_fs(os.environ["ADFRAME_STORE_URL"], use_listings_cache=False)


def reach_store_through(relay, monkeypatch):
    """For workspaces opened from now on. A variable would not do, since fsspec reuses the clients that it has made."""
    monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": relay.url})


class Relay:
    """Passes TCP on to a server on loopback. `url` is the server's, through the relay."""

    def __init__(self, url):
        self._target = ("127.0.0.1", urlsplit(url).port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = url.replace(f":{self._target[1]}", f":{self._listener.getsockname()[1]}")
        self._fault, self._closing = None, threading.Event()
        self._threads = [threading.Thread(target=self._accept)]

    def __enter__(self):
        self._threads[0].start()
        return self

    def __exit__(self, *_):
        self._closing.set()
        for thread in self._threads:
            thread.join()
        self._listener.close()

    @contextlib.contextmanager
    def outage(self, fault):
        """`closed` drops every connection, as a stopped server does. `silent` keeps them and passes nothing on."""
        self._fault = fault
        try:
            yield
        finally:
            self._fault = None

    def _accept(self):
        while not self._closing.is_set():
            if select.select([self._listener], [], [], 0.05)[0]:
                self._threads.append(threading.Thread(target=self._pass, args=(self._listener.accept()[0],)))
                self._threads[-1].start()

    def _pass(self, near):
        with near, socket.create_connection(self._target) as far, contextlib.suppress(OSError):
            for end in (near, far):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while not self._closing.is_set():
                readable = select.select([near, far], [], [], 0.05)[0]
                if self._fault == "closed":
                    return
                if self._fault == "silent":
                    self._closing.wait(0.05)
                    continue
                for source in readable:
                    if not (data := source.recv(1 << 16)):
                        return
                    (far if source is near else near).sendall(data)
