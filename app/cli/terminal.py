"""What commands share at run time: progress and warnings on standard error, and an open workspace."""

import contextlib
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import rich.console
import rich.progress
from pydantic_core import to_json

from app.settings import load_settings, open_workspace
from index.rebuild import Job
from index.storage.urls import redact
from kernels.device import select_device

_SECONDS_A_LINE = 5


class Terminal:
    """A bar on a terminal, and a line now and then in a log."""

    def __init__(self) -> None:
        self._console = rich.console.Console(stderr=True, highlight=False, markup=False, soft_wrap=True)
        columns = (*rich.progress.Progress.get_default_columns()[:3], rich.progress.TimeElapsedColumn())
        self._bar = rich.progress.Progress(
            *columns, console=self._console, transient=True, redirect_stdout=False, disable=not sys.stderr.isatty()
        )
        self._stage, self._shown_at = "", 0.0
        self._warned: set[str] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.clear()

    def progress(self, stage: str, done: int, total: int) -> None:
        if self._bar.disable:
            if stage != self._stage or time.monotonic() > self._shown_at + _SECONDS_A_LINE:
                self._console.print(f"{stage}: {done:,}" + (f" of {total:,}" if total else ""))
                self._shown_at = time.monotonic()
        else:
            if stage != self._stage:
                self.clear()
                self._bar.start()
                self._bar.add_task(stage)
            self._bar.update(self._bar.task_ids[0], completed=done, total=total or None)
        self._stage = stage

    def warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            self._console.print(f"warning: {redact(message)}")

    def clear(self) -> None:
        for task in self._bar.task_ids:
            self._bar.remove_task(task)
        if not self._bar.disable:
            self._bar.stop()


@contextlib.contextmanager
def job_in(root: Path, *, force: bool = False, **flags: Any) -> Iterator[Job]:
    settings = load_settings(root, flags)
    device = select_device(settings.device)
    with open_workspace(root, settings) as workspace, Terminal() as terminal:
        yield Job(workspace, device, terminal.progress, terminal.warn, force, stage=True)


def print_json(value: Any) -> None:
    print(to_json(value, inf_nan_mode="null").decode())


def print_figures(figures: dict[str, Any], *, as_json: bool) -> None:
    if as_json:
        print_json(figures)
        return
    for name, value in figures.items():
        if isinstance(value, float | int | str):
            print(f"{name:<32} {f'{value:.4f}' if isinstance(value, float) else value}")


def describe_funnel(figures: dict[str, Any]) -> None:
    """What a caller would get, in words, on standard error."""
    lines = []
    if figures.get("judged_clicks"):
        lines += [
            f"/v1/{route:<9} has the clicked ad among its first ten for {figures[f'{route}_hit_rate_at_10']:.1%} of "
            f"{figures['judged_clicks']:,} held-out clicks (NDCG@10 {figures[f'{route}_ndcg_at_10']:.4f})."
            for route in ("retrieve", "recommend")
        ]
        if figures["judged_impressions"]:
            lines.append("Both favour ads that the log showed often, so true click rates may score below retrieval.")
    if ratio := figures.get("recommend_calibration"):
        lines.append(
            f"On {figures['judged_recommended_impressions']:,} impressions of ads among its first "
            f"{figures['recommend_calibration_depth']}, /v1/recommend predicts {ratio:.2f} times the real clicks."
        )
    sys.stdout.flush()
    for line in lines:
        print(line, file=sys.stderr)
