import shutil

import pytest

from index.errors import ConflictError
from index.lifecycle import Canary
from tests.workspaces import build, create, opened, write_ads, write_supplied


def test_retention_spares_the_active_previous_canary_and_leased(tmp_path):
    create(tmp_path, **write_supplied(tmp_path / "in", ads=20)[0])
    with opened(tmp_path) as workspace:
        _, previous, active, canary, leased = (build(workspace) for _ in range(5))
        workspace.lifecycle.swap(previous)
        workspace.lifecycle.swap(active)
        workspace.lifecycle.set_canary(Canary(generation=canary, share=0.1))
        lease = workspace.generations.lease(leased)
    with opened(tmp_path, build={"keep": 1}) as workspace:
        build(workspace)
        newest = build(workspace)
        assert workspace.generations.ids() == [previous, active, canary, leased, newest]
        del lease
        newest = build(workspace)
        assert workspace.generations.ids() == [previous, active, canary, newest]


def test_retention_spares_a_generation_that_is_swapped_to_while_it_runs(tmp_path, monkeypatch):
    create(tmp_path, **write_supplied(tmp_path / "in", ads=20)[0])
    with opened(tmp_path) as workspace:
        store, (_, unused, wanted, _) = workspace.generations, [build(workspace) for _ in range(4)]
        unleased = store._unleased

        def meddling(generation):
            if generation == unused:
                workspace.lifecycle.swap(wanted)
            return unleased(generation)

        monkeypatch.setattr(store, "_unleased", meddling)
        store.prune(1, workspace.lifecycle)
        assert (wanted in store.ids(), unused in store.ids()) == (True, False)


def test_a_catalogue_that_is_older_than_a_generation_is_refused(tmp_path):
    create(tmp_path, **write_supplied(tmp_path / "in", ads=20)[0])
    with opened(tmp_path) as workspace:
        first = build(workspace)
    shutil.copy(tmp_path / "catalog.db", tmp_path / "backup.db")
    with opened(tmp_path) as workspace:
        write_ads(workspace, [{"id": "a1", "status": "paused"}])
        second = build(workspace)
    (tmp_path / "catalog.db").unlink()
    with pytest.raises(ConflictError, match=f"{first}, {second} were"):
        opened(tmp_path)
    (tmp_path / "backup.db").replace(tmp_path / "catalog.db")
    with pytest.raises(ConflictError, match=f"that {second} were"):
        opened(tmp_path)
    shutil.rmtree(tmp_path / "generations" / second)
    with opened(tmp_path) as workspace:
        assert workspace.lifecycle.state().active == first
