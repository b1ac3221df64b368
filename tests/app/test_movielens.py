"""The whole way on real data, with no edit to the settings. Set MOVIELENS to a folder of its three CSV files."""

import json
import os
import shutil
from pathlib import Path

import pytest

from app.cli import main
from tests.app.servers import ok, serving, traffic
from tests.workspaces import ids_of, wait_until


@pytest.fixture
def data(tmp_path):
    if "MOVIELENS" not in os.environ:
        pytest.skip("MovieLens may not be redistributed; set MOVIELENS to a folder with ads.csv, users.csv, events.csv")
    return shutil.copytree(Path(os.environ["MOVIELENS"]), tmp_path / "data")


@pytest.mark.timeout(1200)
def test_from_the_log_to_a_scheduled_swap(data, tmp_path, device, capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as exit:
            main([*map(str, arguments), "--device", str(device)])
        assert exit.value.code == 0
        return capsys.readouterr().out

    root = tmp_path / "workspace"
    run("init", root, *(part for name in ("ads", "users", "events") for part in (f"--{name}", data / f"{name}.csv")))
    report = json.loads(run("train", root, "--json"))
    assert report["auc"] > 0.65
    run("build", root)
    with serving(root, device=str(device)) as client:
        with serving(root) as host:
            for user in ({"user_id": number} for number in range(1, 900, 45)):
                for route, body in (("retrieve", {"plan": "exact"}), ("retrieve", {}), ("recommend", {})):
                    mine, its = (ok(one.post(f"/v1/{route}", json={"user": user, **body})) for one in (client, host))
                    key = "value" if route == "recommend" else "score"
                    assert len(set(ids_of(mine)) & set(ids_of(its))) >= 0.9 * len(its["ads"]) > 0
                    assert mine["ads"][0][key] == pytest.approx(its["ads"][0][key], abs=1e-2)
                body = {"user": user, "ads": ids_of(its)}
                mine, its = (ok(one.post("/v1/score", json=body))["scores"] for one in (client, host))
                assert mine == pytest.approx(its, abs=5e-6)
        with traffic(client, "/v1/recommend", {"user": {"user_id": 1}}, threads=1) as responses:
            with (data / "ads.csv").open("a") as ads:
                ads.write("new,A New Film,1998,Comedy\n")
            ok(client.put("/admin/schedule", json={"every_seconds": 1}))
            wait_until(lambda: responses and ok(responses[-1])["generation"] == "g000002", 600)
        assert all(len(ok(response)["ads"]) == 10 for response in responses)
        ready = ok(client.get("/readyz"))
    assert (ready["ads"], ready["device"].startswith(device.type)) == (1683, True)
    with capsys.disabled():
        print(f"\n{len(responses)} requests during the rebuild; {ready}; {report}")
