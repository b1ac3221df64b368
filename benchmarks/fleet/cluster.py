"""A real fleet on loopback: `adframe` processes, each with an empty folder, behind the HAProxy of `docker/`."""

import contextlib
import json
import os
import re
import secrets
import socket
import subprocess
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self, TypeVar

import httpx

_REPOSITORY = Path(__file__).resolve().parents[2]
T = TypeVar("T")


@contextlib.contextmanager
def scratch_database(server: str) -> Iterator[str]:
    """The URL of a new database, which is dropped afterwards."""
    import psycopg

    name = f"scratch_{uuid.uuid4().hex}"
    with psycopg.connect(f"{server}/postgres", autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name}")
        try:
            yield f"{server}/{name}"
        finally:
            connection.execute(f"DROP DATABASE {name} WITH (FORCE)")


def until(condition: Callable[[], T | None], seconds: float = 120, pause: float = 0.02) -> T:
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"not within {seconds} s")
        time.sleep(pause)
    return result


class Node:
    """One process, with its log in a file beside its folder."""

    def __init__(self, command: str, folder: Path, environment: Mapping[str, str]) -> None:
        self.log = folder.with_suffix(".log")
        arguments = [sys.executable, "-m", "app", command, str(folder), "--port", "0"]
        with self.log.open("w") as file:
            self.process = subprocess.Popen(arguments, stderr=file, env=environment, cwd=_REPOSITORY)

    def url(self) -> str:
        """Waits until it is ready."""

        def entries() -> list[dict[str, Any]] | None:
            text = self.log.read_text()
            if self.process.poll() is not None:
                raise RuntimeError(f"the process ended: {text}")
            found = [json.loads(line) for line in text.splitlines(keepends=True) if line.endswith("}\n")]
            return found if any(entry["message"] == "ready" for entry in found) else None

        return next(entry["url"] for entry in until(entries, 240, 0.1) if "url" in entry)


class Cluster(contextlib.ExitStack):
    """The fleet is the one that this process's variables name. Its replicas leave rebuilds to builders."""

    def __init__(self, folder: Path, **variables: str) -> None:
        super().__init__()
        self._folder, self._token = folder, secrets.token_hex()
        own = {"ADFRAME_ADMIN_TOKEN": self._token, "ADFRAME_REBUILDS__HERE": "false", "ADFRAME_DEVICE": "cpu"}
        self._environment = {**os.environ, "OMP_NUM_THREADS": "1", **own, **variables}

    def start(self, command: str) -> Node:
        node = Node(command, self._folder / f"{command}-{uuid.uuid4().hex[:6]}", self._environment)
        self._own(node.process)
        return node

    def client(self, url: str) -> httpx.Client:
        headers = {"Authorization": f"Bearer {self._token}"}
        return self.enter_context(httpx.Client(base_url=url, headers=headers, timeout=120, trust_env=False))

    def proxy(self, replicas: list[str]) -> str:
        """Only the addresses differ from what the Compose file runs."""
        listener = self.enter_context(socket.create_server(("127.0.0.1", 0)))
        servers = "\n    ".join(f"server r{n} {url.removeprefix('http://')}" for n, url in enumerate(replicas))
        text = (_REPOSITORY / "docker/haproxy.cfg").read_text().replace("bind :8000", f"bind fd@{listener.fileno()}")
        text = re.sub(r"resolvers containers\n(    .*\n)+", "", re.sub("server-template .*", servers, text))
        (path := self._folder / "haproxy.cfg").write_text(text)
        with (self._folder / "haproxy.log").open("w") as log:
            arguments = ["haproxy", "-db", "-f", str(path)]
            self._own(subprocess.Popen(arguments, pass_fds=[listener.fileno()], stdout=log, stderr=log))
        return f"http://127.0.0.1:{listener.getsockname()[1]}"

    def _own(self, process: subprocess.Popen[bytes]) -> None:
        self.enter_context(process)
        self.callback(process.kill)


class Load:
    """Sends one request again and again from each client, for as long as the block runs."""

    def __init__(self, clients: list[httpx.Client], body: Mapping[str, Any], pause: float = 0) -> None:
        self.answered: list[tuple[float, dict[str, Any]]] = []  # each with the time at which it came
        self.failures: list[str] = []
        self._stop = threading.Event()
        self._threads = [threading.Thread(target=self._send, args=(client, body, pause)) for client in clients]

    def __enter__(self) -> Self:
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        for thread in self._threads:
            thread.join()

    def _send(self, client: httpx.Client, body: Mapping[str, Any], pause: float) -> None:
        while not self._stop.wait(pause):
            try:
                answer = client.post("/v1/retrieve", json=body).raise_for_status().json()
                self.answered.append((time.monotonic(), answer))
            except httpx.HTTPError as error:
                self.failures.append(repr(error))
