import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from index.catalog.tables import leases
from index.errors import LeaseLostError
from index.storage.shared_generations import SharedGenerationStore
from scheduler.rebuilds import builder, manager
from tests.app.servers import ok, serving
from tests.fleet.services import Relay, needs_services, store_files
from tests.workspaces import build, opened, wait_until

pytestmark = needs_services


def take_over(workspace, work):
    """As another process does when the holder has been frozen for a whole term."""
    lease = workspace.lease(work)

    def taken():
        with workspace.database.write_aside() as connection:
            connection.execute(leases.update().where(leases.c.name == work).values(expires_at=0))
        return lease.acquire()

    with ThreadPoolExecutor(1) as apart:  # outside the holder's fence
        apart.submit(wait_until, taken).result()
    return lease


def test_one_of_many_gets_the_lease(fleet):
    with opened(fleet) as workspace, ThreadPoolExecutor(8) as pool:
        for _ in range(5):
            rivals = [workspace.lease("work") for _ in range(8)]
            assert sum(pool.map(lambda lease: lease.acquire(), rivals)) == 1
            for lease in rivals:
                lease.release()


def test_a_lease_outlasts_a_long_import_but_not_silence(fleet):
    with (
        Relay(os.environ["ADFRAME_DATABASE_URL"]) as relay,
        opened(fleet, database_url=relay.url, fleet={"lease_seconds": 2}) as first,
        opened(fleet) as second,
    ):
        old, new = first.lease("work"), second.lease("work")
        assert old.acquire()
        with second.database.write():
            time.sleep(2.5)
        assert not new.acquire()
        with relay.outage("closed"):
            wait_until(new.acquire, 30)
        wait_until(lambda: not old.held, 30)
        old.release()
        assert not second.lease("work").acquire()
        new.release()


def test_a_builder_that_lost_its_lease_publishes_nothing_and_its_id_is_not_reused(fleet, tmp_path, monkeypatch):
    files, root = store_files()
    upload = SharedGenerationStore.upload

    def late(store, folder):
        take_over(other, "build").release()
        return upload(store, folder)

    with opened(fleet) as frozen, opened(tmp_path / "other") as other:
        with monkeypatch.context() as patch, pytest.raises(LeaseLostError):
            patch.setattr(SharedGenerationStore, "upload", late)
            build(frozen)
        assert files.exists(f"{root}/generations/g000002/manifest.json")
        assert other.generations.ids() == ["g000001"]
        assert not (fleet / "generations/g000002").exists()
        assert build(other) == "g000003"
        assert not files.exists(f"{root}/generations/g000002/manifest.json")


@pytest.mark.parametrize(("moment", "published"), [("before", ["g000001"]), ("after", ["g000001", "g000002"])])
def test_a_scheduler_that_lost_its_lease_activates_nothing_and_the_run_passes_on(fleet, monkeypatch, moment, published):
    rivals, returned = [], threading.Event()

    def losing(order, *_):
        if moment == "before" and not rivals:
            rivals.append(take_over(other, "scheduler"))
        with ThreadPoolExecutor(1) as apart:  # as in a subprocess, only the order brings the fence
            outcome = apart.submit(builder.carry_out, order).result()
        if not rivals:
            rivals.append(take_over(other, "scheduler"))
        returned.set()
        return outcome

    monkeypatch.setattr(manager, "build_apart", losing)
    with opened(fleet) as other, serving(fleet, fleet={"lease_seconds": 2}) as client:
        finish, ended = client.service.manager._finish, threading.Event()
        monkeypatch.setattr(client.service.manager, "_finish", lambda *given: (ended.set(), finish(*given)))
        path = f"/admin/rebuilds/{ok(client.post('/admin/rebuilds'), 202)['id']}"
        assert returned.wait(120)
        assert ended.wait(120)
        wait_until(lambda: not client.service.manager.leading)
        assert (other.generations.ids(), other.lifecycle.state().active) == (published, "g000001")
        assert ok(client.get(path))["state"] == "running"
        rivals[0].release()
        run = wait_until(lambda: (found := ok(client.get(path)))["finished_at"] and found)
        assert (run["state"], run["attempt"]) == ("succeeded", 2)
        assert ok(client.get("/readyz"))["generation"] == run["generation"] != "g000001"
