"""The long jobs on a workspace: reading its sources, training, and building a gated generation."""

import contextlib
import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from index.catalog.ads import ads_changed_since
from index.errors import DamagedError, NotFoundError
from index.files import checksums
from index.generation.build import current_recipe, gather_inputs, write_generation
from index.generation.comparison import compare_models
from index.generation.gates import Candidate, run_gates
from index.generation.manifest import Manifest, write_manifest
from index.generation.probes import record_probes
from index.generation.store import Lease
from index.sources.log import load_log
from index.sources.sync import changed_sources, source_stamps, sync_sources
from index.workspace import Workspace
from towers import evaluation, training
from towers.progress import Progress


@dataclass(frozen=True)
class Job:
    """What every long job needs."""

    workspace: Workspace
    device: torch.device
    progress: Progress
    warn: Callable[[str], None]
    force: bool = False  # overrides the gates

    def read_sources(self) -> None:
        with self.workspace.building():
            sync_sources(self.workspace, force=self.force, progress=self.progress, warn=self.warn)

    def train(self, since: float | None = None, until: float | None = None) -> dict[str, Any]:
        """Train the retrieval model and the ranker `default`, for the next build to take."""
        stamp = _training_stamp(self.workspace)
        self.read_sources()
        log = load_log(self.workspace, since=since, until=until, warn=self.warn)
        trained = training.train(
            log, options=self.workspace.config.training, device=self.device, progress=self.progress
        )
        self.workspace.models.save({"default": trained.ranker}, trained.retrieval, trained.report, stamp)
        for warning in trained.report.get("warnings", ()):
            self.warn(warning)
        return trained.report

    def evaluate(self, **split: Any) -> dict[str, Any]:
        self.read_sources()
        log, options = load_log(self.workspace, warn=self.warn), self.workspace.config.training
        figures = evaluation.evaluate(log, options=options, device=self.device, progress=self.progress, **split)
        for warning in figures["warnings"]:
            self.warn(warning)
        return figures

    def build(self, *, keep_inputs: bool = False) -> Manifest:
        """Publish a generation, marked with what the gates found. Activating it is the caller's decision.

        With `keep_inputs`, it takes the active generation's models, vectors and matrix, and refreshes only the ads.
        """
        workspace, store = self.workspace, self.workspace.generations
        with workspace.building():
            sync_sources(workspace, force=self.force, progress=self.progress, warn=self.warn)
            active = self._lease_active(required=keep_inputs)
            generation = store.next_id()
            with store.publishing(generation) as folder:
                recipe = gather_inputs(workspace, folder, active if keep_inputs else None)
                manifest = write_generation(workspace, folder, generation, recipe, self.device, self.progress)
                overlap = record_probes(folder, manifest, active.folder if active else None, self.device)
                comparison = active and compare_models(workspace, folder, recipe, active, self.progress, self.warn)
                manifest.gates = run_gates(
                    Candidate(manifest, active and active.manifest, overlap, workspace.config.gates, comparison)
                )
                manifest.accepted = self.force or all(gate.passed for gate in manifest.gates)
                manifest.files = checksums(folder)
                write_manifest(folder, manifest)
            if manifest.embedded < manifest.ads:
                self.warn(
                    f"{manifest.ads - manifest.embedded:,} of {manifest.ads:,} ads have no vector and no features"
                )
            store.prune(workspace.config.build.keep, workspace.lifecycle)
        return manifest

    def _lease_active(self, *, required: bool) -> Lease | None:
        active = self.workspace.lifecycle.state().active
        try:
            return self.workspace.generations.lease(active) if active else None
        except (DamagedError, NotFoundError) as error:
            if required:
                raise
            self.warn(f"the new generation is not compared with the active one: {error}")
            return None


def up_to_date(workspace: Workspace, *, keep_inputs: bool) -> bool:
    """Whether a rebuild would only repeat the active generation. It reads no source's content."""
    active = workspace.lifecycle.state().active
    with contextlib.suppress(DamagedError, NotFoundError):
        if active and not changed_sources(workspace):
            manifest = workspace.generations.manifest(active)
            same_inputs = keep_inputs or _has_current_inputs(workspace, manifest)
            return same_inputs and not ads_changed_since(workspace.database, manifest.position)
    return False


def inputs_were_rejected(workspace: Workspace) -> bool:
    """Whether the gates have already refused the models and files that a build would take now."""
    for generation in reversed(workspace.generations.ids()):
        with contextlib.suppress(DamagedError, NotFoundError):
            if _has_current_inputs(workspace, manifest := workspace.generations.manifest(generation)):
                return not manifest.accepted
    return False


def trained_on_latest(workspace: Workspace) -> bool:
    return workspace.models.current().trained_on == _training_stamp(workspace)


def _has_current_inputs(workspace: Workspace, manifest: Manifest) -> bool:
    recipe = current_recipe(workspace, workspace.models.current())
    if not workspace.config.sources.model:
        recipe.model = manifest.recipe.model  # it follows from the other inputs
    return recipe == manifest.recipe and manifest.recall_floor == workspace.config.build.recall_floor


def _training_stamp(workspace: Workspace) -> str:
    return hashlib.sha256(repr((source_stamps(workspace), workspace.config.training)).encode()).hexdigest()


def failed_gates(manifest: Manifest) -> str:
    failures = "; ".join(f"{gate.gate}: {gate.detail}" for gate in manifest.gates if not gate.passed)
    return f"generation {manifest.id} failed its gates ({failures})"
