"""Generations and models between machines, which here are folders that share nothing."""

import shutil

import pytest

from app.fleet import move_to_fleet
from index.errors import ConflictError, DamagedError, NotFoundError
from index.lifecycle import Canary
from index.presence import Presence, Report
from index.storage.bucket import Bucket
from index.storage.files import checksums
from tests.app.servers import ok, problem, serving
from tests.fleet.services import join, needs_services, new_fleet, store_files
from tests.workspaces import build, create, ignore, opened
from towers.progress import silent
from towers.stack import load_any

pytestmark = needs_services


def names_in(folder):
    return {path.relative_to(folder) for path in folder.rglob("*")}


def test_the_manifest_goes_last_and_the_cache_mends_itself(fleet, tmp_path, monkeypatch):
    put, sent = Bucket.put, []
    monkeypatch.setattr(Bucket, "put", lambda *given: (put(*given), sent.append(given[-1])))
    with opened(fleet) as workspace:
        second = build(workspace)
    assert (sent[-1], "manifest.json" in sent[0]) == (["manifest.json"], False)
    built = checksums(fleet / "generations" / second)
    with opened(tmp_path / "other") as other:
        folder = other.generations.lease(second).folder
        assert names_in(folder) == names_in(fleet / "generations" / second)  # empty folders too
        for damage in (
            lambda: (folder / "ads.arrow").write_bytes(b"x"),
            lambda: shutil.rmtree(folder / "search"),
            lambda: shutil.copytree(fleet / "generations/g000001", folder, dirs_exist_ok=True),  # whole, but another
        ):
            assert checksums(folder) == built
            damage()
            assert other.generations.lease(second).manifest.id == second
        assert checksums(folder) == built


def test_damage_in_the_store_is_refused_and_the_old_generation_serves_on(fleet, tmp_path):
    files, root = store_files()
    with opened(fleet) as workspace:
        second = build(workspace)
    with serving(tmp_path / "other") as client:
        for name in ("ads.arrow", "manifest.json"):
            whole = files.cat_file(path := f"{root}/generations/{second}/{name}")
            for damaged in (bytes([whole[0] ^ 1]) + whole[1:], whole[:-1], None):
                files.pipe_file(path, damaged) if damaged else files.rm_file(path)
                problem(client.post("/admin/swap", json={"generation": second}), 409, name)
            files.pipe_file(path, whole)
        assert not (tmp_path / "other/generations" / second).exists()
        problem(client.post("/admin/swap", json={"generation": "../models\0"}), 404)
        assert ok(client.get("/readyz"))["generation"] == "g000001"
        ok(client.post("/admin/swap", json={"generation": second}))
    files.rm_file(path)
    with serving(tmp_path / "new") as client:
        assert ok(client.get("/readyz"))["generation"] == "g000001"


def test_retention_spares_what_any_machine_uses_and_clears_store_and_cache(fleet, tmp_path):
    files, root = store_files()
    with opened(fleet, build={"keep": 9}) as workspace, opened(tmp_path / "other", build={"keep": 1}) as other:
        previous, active, canary, lagging = (build(workspace) for _ in range(4))
        workspace.lifecycle.swap(previous)
        workspace.lifecycle.swap(active)
        workspace.lifecycle.set_canary(Canary(generation=canary, share=0.1))
        presence = Presence(workspace.database)
        presence.report(Report(role="replica", version="", device="", ready=True, builds=False, generation=lagging))
        other.generations.prune(1, other.lifecycle)
        assert workspace.generations.ids() == [previous, active, canary, lagging]
        newest = build(other)
        presence.leave()
        other.generations.prune(1, other.lifecycle)
        kept = [previous, active, canary, newest]
        assert workspace.generations.ids() == sorted({path.split("/")[3] for path in files.find(f"{root}/generations")})
        assert workspace.generations.ids() == kept
        with pytest.raises(NotFoundError, match="retention"):  # a swap that had loaded it just before
            workspace.lifecycle.swap(lagging)
        workspace.generations.lease(newest)
        assert sorted(path.name for path in (fleet / "generations").glob("g*")) == kept


def test_any_machine_builds_with_the_models_that_another_saved(variables, trained, tmp_path, monkeypatch):
    join(monkeypatch, variables)
    move_to_fleet(trained, silent, ignore)
    files, root = store_files()
    with opened(trained) as first, opened(tmp_path / "other") as other:
        shutil.copytree(trained / "data", other.root / "data")
        old = first.models.current().rankers["default"]
        ranker = load_any(first.models.folder / old)
        first.models.save({"default": ranker})
        other.models.save({"second": ranker})
        models = first.models.current()
        assert {path.split("/")[3] for path in files.find(f"{root}/models")} == models.folders
        assert old not in models.folders
        recipe = other.generations.manifest(build(other)).recipe
        assert (recipe.rankers.keys(), recipe.retrieval) == ({"default", "second"}, models.retrieval)
        files.pipe_file(f"{root}/models/{models.rankers['second']}/weights.safetensors", b"x")
        with pytest.raises(DamagedError, match=r"weights\.safetensors"):
            build(first)


def test_a_store_is_one_catalogues_alone(fleet, variables, tmp_path, monkeypatch):
    with opened(tmp_path / "lost", store_url="s3://adframe-tests/nothing-here") as lost:
        with pytest.raises(ConflictError, match="check store_url") as caught:
            lost.generations.lease("g000001")
        assert not isinstance(caught.value, DamagedError)  # or a start would move the fleet to an older generation
    with new_fleet() as second:
        join(monkeypatch, second | {"ADFRAME_STORE_URL": variables["ADFRAME_STORE_URL"]})
        with pytest.raises(ConflictError, match="another catalogue"):
            create(tmp_path / "second")
