from index.lifecycle import Canary
from tests.workspaces import build, create, opened, write_supplied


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
