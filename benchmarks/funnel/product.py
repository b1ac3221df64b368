"""A source tree's commands and server, driven as a user drives them."""

import contextlib
import hashlib
import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import orjson

from benchmarks.service.servers import Server, running

TABLES = ("ads", "users", "events")
_PACKAGES = ("app", "scheduler", "index", "towers", "kernels")
_CALLERS = 4


@dataclass(frozen=True)
class Product:
    checkout: Path
    device: str
    threads: int | None = None

    def workspace(self, inputs: Path, seed: int, keep: Path) -> tuple[Path, dict[str, float]]:
        """A trained and built workspace, and what training cost.

        One under `keep` is used again only if the source, the inputs, the settings and the threads are all the same.
        """
        tables = {name: path for name in TABLES for path in inputs.glob(f"{name}.*")}
        files = (path for package in _PACKAGES for path in (self.checkout / package).rglob("*"))
        sources = sorted(path for path in files if path.suffix in (".py", ".cu", ".cuh"))
        variables = self._variables() | {"ADFRAME_TRAINING__SEED": str(seed)}
        settings = sorted(item for item in variables.items() if item[0].startswith(("ADFRAME_", "OMP_")))
        key = digest([*tables.values(), *sources], self.device, settings)
        folder = keep / f"{inputs.name}-{self.checkout.name}-{seed}-{key}"
        root, record = folder / "workspace", folder / "cost.json"
        if not record.exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
            self._command("init", root, variables, *(f"--{name}={path}" for name, path in tables.items()))
            seconds, used = self._command("train", root, variables)
            self._command("build", root, variables)
            record.write_text(json.dumps({"train s": seconds, "train cpu s": used}))
        return root, json.loads(record.read_text())

    @contextlib.contextmanager
    def serve(self, root: Path) -> Iterator[Server]:
        arguments = ("app", "serve", root, "--port", "{port}", "--device", self.device)
        with running(*arguments, variables=self._variables(), folder=self.checkout) as server:
            server.wait()
            yield server

    def _variables(self) -> dict[str, str]:
        path = os.pathsep.join(filter(None, [str(self.checkout), os.environ.get("PYTHONPATH")]))
        threads = {"OMP_NUM_THREADS": str(self.threads)} if self.threads else {}
        return {**threads, **os.environ, "PYTHONPATH": path}

    def _command(self, name: str, root: Path, variables: dict[str, str], *flags: str) -> tuple[float, float]:
        """Its seconds on the wall and on the processors. What it prints is left beside the workspace."""
        command = [sys.executable, "-m", "app", name, str(root), "--device", self.device, *flags]
        output, started = root.with_name(f"{name}.log"), time.monotonic()
        with output.open("w") as file:
            process = subprocess.Popen(command, cwd=self.checkout, env=variables, stdout=file, stderr=file)
            _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            raise RuntimeError(f"adframe {name} ended with {process.returncode}: {output.read_text()[-2000:]}")
        return time.monotonic() - started, usage.ru_utime + usage.ru_stime


def ask(server: Server, path: str, bodies: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    with ThreadPoolExecutor(_CALLERS) as pool:
        return list(pool.map(lambda body: server.call("POST", path, orjson.dumps(body)), bodies))


def digest(files: Iterable[Path], *more: object) -> str:
    hashed = hashlib.sha256(repr(more).encode())
    for path in files:
        hashed.update(path.read_bytes())
    return hashed.hexdigest()[:10]
