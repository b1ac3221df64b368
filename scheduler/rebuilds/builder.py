"""The build subprocess, from both sides. Its crashes, memory and CPU time stay out of serving."""

import contextlib
import gc
import os
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

from pydantic import BaseModel

from index.catalog.database import Fence, fenced
from index.config import Config
from index.errors import RejectedError, UnavailableError
from index.generation.manifest import GateResult
from index.rebuild import Job, failed_gates
from index.storage.urls import redact
from index.workspace import Workspace
from kernels.device import select_device
from kernels.errors import DeviceError
from scheduler.rebuilds.runs import RunState
from towers.errors import InputError
from towers.progress import silent

THREADS = "OMP_NUM_THREADS"
THREADS_ARE_A_SHARE = "_ADFRAME_THREADS_ARE_A_SHARE"  # that number is one rank's, and does not bind a build
_NICENESS = 5  # requests come first, yet a build still gets a quarter of a busy core


class Order(BaseModel):
    root: Path
    config: Config
    device: str
    train: bool
    force: bool
    keep_inputs: bool
    stage: bool = False
    automatic: bool = False  # nobody asked for it
    fence: Fence | None = None  # the tenure of the scheduler that gave the order


class Outcome(BaseModel):
    state: RunState
    generation: str | None = None
    error: str | None = None
    gates: list[GateResult] = []
    warnings: list[str] = []


INTERRUPTED = Outcome(state="failed", error="the process that ran this rebuild stopped, or lost its lease")


def child_environment() -> dict[str, str]:
    """The child runs with -P and this path, since the working folder may hold an `app` or an `index` of its own."""
    path = os.pathsep.join([str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])])
    environment = {**os.environ, "PYTHONPATH": path}
    if environment.pop(THREADS_ARE_A_SHARE, None):
        environment.pop(THREADS, None)
    return environment


def build_apart(order: Order, time_limit: float, stopping: threading.Event) -> Outcome:
    """Run the order in a child process, and end it at the time limit or once `stopping` is set."""
    deadline = time.monotonic() + time_limit
    with (
        tempfile.TemporaryFile() as errors,
        tempfile.TemporaryFile() as output,
        subprocess.Popen(
            [sys.executable, "-P", "-m", "scheduler.rebuilds.builder"],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=errors,
            env=child_environment(),
            start_new_session=True,  # Ctrl-C is for the server, which then ends the child itself
        ) as child,
    ):
        try:
            assert child.stdin
            with contextlib.suppress(BrokenPipeError, ProcessLookupError):  # a child that is dead already is told below
                os.setpriority(os.PRIO_PROCESS, child.pid, os.getpriority(os.PRIO_PROCESS, 0) + _NICENESS)
                unsent = order.model_dump_json().encode() + b"\n"
                while unsent:
                    unsent = unsent[child.stdin.write(unsent) :]
            while child.poll() is None:
                if stopping.wait(0.05):
                    return INTERRUPTED.model_copy()
                if time.monotonic() > deadline:
                    return Outcome(
                        state="failed", error=f"the build passed rebuilds.time_limit_seconds ({time_limit:g})"
                    )
        finally:
            child.kill()
        output.seek(0)
        errors.seek(0)
        if child.returncode == 0 and (lines := output.read().splitlines()):
            return Outcome.model_validate_json(lines[-1])
        how = f"was killed by signal {-child.returncode}" if child.returncode < 0 else "crashed"
        return Outcome(
            state="failed", error=f"the build {how}. {redact(errors.read().decode(errors='replace'))[-1000:]}".strip()
        )


def carry_out(order: Order) -> Outcome:
    warnings: dict[str, None] = {}
    try:
        with Workspace(order.root, order.config) as workspace, fenced(order.fence):
            job = Job(workspace, select_device(order.device), silent, warnings.setdefault, order.force, order.stage)
            if order.automatic:
                manifest = job.refresh(train=order.train, keep_inputs=order.keep_inputs)
            else:
                if order.train:
                    job.train()
                manifest = job.build()
    except (InputError, UnavailableError, DeviceError, OSError) as error:
        state: RunState = "rejected" if isinstance(error, RejectedError) else "failed"
        return Outcome(state=state, error=str(error), warnings=list(warnings))
    return Outcome(
        state="succeeded" if manifest.accepted else "rejected",
        generation=manifest.id,
        error=None if manifest.accepted else failed_gates(manifest),
        gates=manifest.gates,
        warnings=list(warnings),
    )


def _end_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)  # returns when the parent's end closes, however the parent died
    os._exit(1)


def _main() -> None:
    gc.freeze()  # no collection then walks what the imports made, which took most of a second at the exit alone
    gc.set_threshold(20_000)
    order = Order.model_validate_json(sys.stdin.readline())
    threading.Thread(target=_end_with_parent, daemon=True).start()
    print(carry_out(order).model_dump_json(), flush=True)


if __name__ == "__main__":
    _main()
