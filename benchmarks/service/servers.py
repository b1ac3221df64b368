"""The servers under measurement, each a process on loopback."""

import contextlib
import os
import re
import secrets
import socket
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import httpx
import psutil
import torch


class Server:
    def __init__(self, process: subprocess.Popen[bytes], port: int, client: httpx.Client) -> None:
        self.port, self._process, self._client, self._started = port, process, client, time.monotonic()
        self.headers = {"Authorization": client.headers["Authorization"]}

    def wait(self) -> float:
        """Seconds from its start until it is ready."""
        while self._process.poll() is None:
            with contextlib.suppress(httpx.TransportError):
                if self._client.get("/readyz").is_success:
                    return time.monotonic() - self._started
            time.sleep(0.05)
        raise RuntimeError(f"{self._process.args!r} ended")

    def call(self, method: str, path: str, body: bytes | None = None) -> Any:
        response = self._client.request(method, path, content=body, headers={"Content-Type": "application/json"})
        if not response.is_success:
            raise RuntimeError(f"{method} {path}: {response.text}")
        return response.json()

    def rebuild(self, body: bytes = b"{}") -> str:
        run = self.call("POST", "/admin/rebuilds", body)
        while not run["finished_at"]:
            time.sleep(0.5)
            run = self.call("GET", f"/admin/rebuilds/{run['id']}")
        if run["state"] != "succeeded":
            raise RuntimeError(f"the rebuild {run['state']}: {run['error']}")
        return run["generation"]

    def post(self, path: str, body: bytes, *, method: str = "POST") -> httpx.Response:
        return self._client.request(method, path, content=body)

    def host_mib(self) -> float:
        """Of all its processes, with the pages that they share counted once."""
        return sum(memory.pss for _, memory in self._memory()) / 2**20

    def processes(self) -> set[psutil.Process]:
        first = psutil.Process(self._process.pid)
        return {first, *first.children(recursive=True)}

    def kill(self) -> None:
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()

    def peak_mib(self, processes: Iterable[psutil.Process]) -> float:
        """The sum of the most that each of these has ever had resident, which no moment can have exceeded."""
        statuses = (Path(f"/proc/{process.pid}/status").read_text() for process in processes)
        return sum(int(peak) for status in statuses for peak in re.findall(r"VmHWM:\s*(\d+)", status)) / 2**10

    def private_mib(self) -> dict[str, float]:
        """What each of its processes adds, in the order of their start."""
        return {f"process {pid}": memory.uss / 2**20 for pid, memory in self._memory()}

    def _memory(self) -> Iterator[tuple[int, Any]]:
        first = psutil.Process(self._process.pid)
        for process in (first, *first.children(recursive=True)):
            with contextlib.suppress(psutil.NoSuchProcess):
                yield process.pid, process.memory_full_info()

    def metric(self, name: str) -> float:
        lines = self._client.get("/metrics").text.splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(f"adframe_{name}"))


@contextlib.contextmanager
def running(
    *arguments: object, variables: Mapping[str, str] = os.environ, folder: Path | None = None
) -> Iterator[Server]:
    """`{port}` among the arguments is a free port."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    token = secrets.token_hex()
    variables = {**variables, "ADFRAME_ADMIN_TOKEN": token, "ADFRAME_SCHEDULE__PAUSED": "true"}
    command = [sys.executable, "-m", *(str(port if argument == "{port}" else argument) for argument in arguments)]
    headers = {"Authorization": f"Bearer {token}"}
    with (
        subprocess.Popen(command, env=variables, cwd=folder) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", headers=headers, timeout=900, trust_env=False) as client,
    ):
        try:
            yield Server(process, port, client)
        finally:
            client.close()
            process.terminate()


def adframe(
    root: Path, device: torch.device, workers: int | None = None, checkout: Path | None = None
) -> contextlib.AbstractContextManager[Server]:
    flags = ("--port", "{port}", "--device", device, *(("--workers", workers) if workers else ()))
    return running("app", "serve", root, *flags, variables=environment(checkout), folder=checkout)


def environment(checkout: Path | None) -> Mapping[str, str]:
    """In which another checkout's source comes before the installed one."""
    if checkout is None:
        return os.environ
    return {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, [str(checkout), os.environ.get("PYTHONPATH")]))}


def peer(*root_and_device: object) -> contextlib.AbstractContextManager[Server]:
    """With no arguments, it has only the empty route."""
    return running("benchmarks.service.peer", "{port}", *root_and_device)
