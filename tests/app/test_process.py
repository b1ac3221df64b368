"""`adframe serve` as a process: real build subprocesses and signals."""

import json
import signal
import socket
import subprocess
import sys

import numpy as np
import pytest
import scipy.sparse

from tests.app.servers import command, environment, ok, server_process, traffic
from tests.workspaces import assert_top, wait_until


def test_a_new_matrix_is_swapped_in_on_schedule_while_requests_succeed_and_sigterm_drains(supplied, device):
    root, vectors, old = supplied
    body = {"vector": vectors[0].tolist(), "features": {"0": 9, "1": -9}, "k": 20}
    with server_process(root, device=device, ADFRAME_SCHEDULE__EVERY_SECONDS="1") as client:
        ready = next(entry for entry in client.log() if entry["message"] == "ready")
        assert ready["backends"] == ok(client.get("/readyz"))["backends"]
        assert ready["device"].startswith(device.type)
        assert ready["backends"]["faiss"].startswith("faiss-gpu" if device.type == "cuda" else "faiss")
        with traffic(client, "/v1/retrieve", body | {"plan": "exact"}, threads=1) as responses:
            wait_until(lambda: responses)
            scipy.sparse.save_npz(root / "in/next.npz", scipy.sparse.csr_array(~old))
            (root / "in/next.npz").replace(root / "in/matrix.npz")
            wait_until(lambda: ok(responses[-1])["generation"] == "g000002", 240)
        for reply in map(ok, responses):
            matrix = old if reply["generation"] == "g000001" else ~old
            scores = vectors @ vectors[0] + matrix[:, :2] @ np.array([9, -9])
            assert_top(reply, {f"a{row}": score for row, score in enumerate(scores)}, 20)
        with socket.create_connection(("127.0.0.1", client.base_url.port), 60) as connection:
            text = json.dumps(body).encode()
            connection.sendall(
                b"POST /v1/retrieve HTTP/1.1\r\nHost: t\r\nExpect: 100-continue\r\nContent-Length: %d\r\n\r\n"
                % len(text)
            )
            assert b" 100 " in connection.recv(4096)
            client.process.send_signal(signal.SIGTERM)
            with pytest.raises(subprocess.TimeoutExpired):
                client.process.wait(0.5)
            connection.sendall(text)
            assert connection.recv(4096).startswith(b"HTTP/1.1 200")
        assert client.process.wait(60) == 0


def test_a_port_in_use_is_named_with_no_traceback(supplied):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        arguments = command("serve", supplied[0], "--port", taken.getsockname()[1])
        result = subprocess.run(arguments, env=environment(), capture_output=True, text=True, check=False)
    assert result.returncode == 1
    assert result.stderr.startswith("error: cannot listen on 127.0.0.1")


POISONED = """
import sys, torch
from pathlib import Path
from tests.app.servers import ok, problem, serving
from tests.workspaces import wait_until
with serving(Path(sys.argv[1]), device="cuda") as client:
    ok(client.get("/healthz"))
    torch.zeros(1, device="cuda")[torch.tensor([9], device="cuda")]
    wait_until(lambda: client.get("/healthz").status_code == 503, 20)
    problem(client.post("/v1/retrieve", json={"features": {}}), 503, "device")
    print("unhealthy", flush=True)
"""


@pytest.mark.gpu
def test_a_real_sticky_error_fails_health(supplied):
    arguments = [sys.executable, "-c", POISONED, supplied[0]]
    result = subprocess.run(arguments, env=environment(), capture_output=True, text=True, check=False)
    assert "unhealthy" in result.stdout, result.stderr


def test_an_engine_that_cannot_start_ends_the_command_with_its_cause(supplied):
    arguments = command("serve", supplied[0], "--port", 0, "--device", "cuda:99")
    result = subprocess.run(arguments, env=environment(), capture_output=True, text=True, check=False)
    assert result.returncode == 1
    assert result.stderr.splitlines()[-1].startswith("error: device cuda:99 was asked for")
    assert "Traceback" not in result.stderr
