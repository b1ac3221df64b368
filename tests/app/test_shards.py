"""`adframe serve` under torchrun itself."""

import json
import socket
import subprocess
import sys

import psutil

from tests.app.servers import client_of, environment, ok, problem, traffic
from tests.workspaces import assert_top, build, opened, wait_until

# torchrun's store would listen on every interface. One that the process already has on that port is used in its place.
TORCHRUN = """
import sys, torch.distributed as dist, torch.distributed.run as run
port, listener = map(int, sys.argv[1:3])
store = dist.TCPStore("127.0.0.1", port, is_master=True, multi_tenant=True, master_listen_fd=listener)
run.main(["--master-addr", "127.0.0.1", "--master-port", str(port), *sys.argv[3:]])
"""


def test_a_group_serves_changes_and_a_swap_and_never_answers_without_a_rank(supplied, device):
    root, vectors, _ = supplied
    log_path, query = root / "group.log", {"vector": vectors[0].tolist(), "k": 20}
    scores = {f"a{row}": score for row, score in enumerate(vectors @ vectors[0])}

    def logged(message):
        assert agent.poll() is None, log_path.read_text()
        entries = (json.loads(line) for line in log_path.read_text().splitlines() if line[:1] + line[-1:] == "{}")
        return next((entry for entry in entries if entry["message"] == message), None)

    with socket.create_server(("127.0.0.1", 0)) as listener, log_path.open("w") as log:
        # The long interval keeps torchrun from ending the group before its health can be read.
        options = [listener.getsockname()[1], listener.fileno(), "--nproc-per-node", 2, "--monitor-interval", 600]
        served = ["-m", "app", "serve", root, "--port", 0, "--device", device]
        arguments = [sys.executable, "-c", TORCHRUN, *options, *served]
        variables = environment(GLOO_SOCKET_IFNAME=socket.if_indextoname(1))
        agent = subprocess.Popen(list(map(str, arguments)), stderr=log, env=variables, pass_fds=[listener.fileno()])
    try:
        wait_until(lambda: logged("ready"), 300)
        ranks = {int(child.environ()["RANK"]): child for child in psutil.Process(agent.pid).children()}
        sockets = [own for process in (psutil.Process(agent.pid), *ranks.values()) for own in process.net_connections()]
        assert {own.laddr.ip for own in sockets if own.status == "LISTEN"} == {"127.0.0.1"}
        with client_of(logged("starting")["url"].rsplit(":", 1)[1]) as client:
            assert ok(client.get("/readyz"))["ads"] == len(vectors)
            assert_top(best := ok(client.post("/v1/retrieve", json=query)), scores, 20)
            for ad in best["ads"][:6]:
                ok(client.patch(f"/admin/ads/{ad['id']}", json={"status": "paused"}))
                del scores[ad["id"]]
                assert_top(ok(client.post("/v1/retrieve", json=query)), scores, 20)
            assert "adframe_overlay_ads" in client.get("/metrics").text

            with opened(root) as workspace:
                newer = build(workspace)
            with traffic(client, "/v1/retrieve", query) as responses:
                ok(client.post("/admin/swap", json={"generation": newer, "force": True}))
            assert responses
            for response in responses:
                assert_top(ok(response), scores, 20)
            assert ok(client.post("/v1/retrieve", json=query))["generation"] == newer

            with traffic(client, "/v1/retrieve", query) as responses:
                ranks[1].kill()
                wait_until(lambda: client.get("/healthz").status_code == 503)
            for response in responses:
                if response.status_code != 503:
                    assert_top(ok(response), scores, 20)
            problem(client.post("/v1/retrieve", json=query), 503, "rank 1 of 2 was lost")
            problem(client.get("/readyz"), 503, "rank 1 of 2 was lost")
    finally:
        agent.terminate()
        agent.wait()
