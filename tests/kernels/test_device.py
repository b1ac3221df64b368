"""The memory that a process may still take, and its streams."""

from types import SimpleNamespace

import psutil
import pytest
import torch

from kernels import device

HOST = 10_000
V2 = {"memory.max": 1000, "memory.current": 900, "memory.stat": "anon 600\nactive_file 100\ninactive_file 200\n"}
V1 = {
    "memory.limit_in_bytes": 1000,
    "memory.usage_in_bytes": 900,
    "memory.stat": "inactive_file 1\ntotal_active_file 100\ntotal_inactive_file 200\n",
}


@pytest.mark.parametrize(
    ("own", "groups", "free"),
    [
        ("0::/", {"": V2}, 400),
        ("0::/", {"": V2 | {"memory.max": "max"}}, HOST),
        ("0::/pod/app", {"pod": V2, "pod/app": V2 | {"memory.max": 5000}}, 400),
        ("0::/", {"": V2 | {"memory.current": 2000}}, 0),
        ("5:cpu,cpuacct:/docker/1\n4:memory:/docker/1\n0::/", {"memory": V1}, 400),
        ("4:memory:/", {"memory": V1 | {"memory.limit_in_bytes": 2**63 - 4096}}, HOST),
        (None, {}, HOST),
    ],
)
def test_a_containers_limit_bounds_the_free_memory(own, groups, free, tmp_path, monkeypatch):
    if own:
        (tmp_path / "own").write_text(own + "\n")
    for folder, files in groups.items():
        (tmp_path / folder).mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (tmp_path / folder / name).write_text(f"{text}")
    monkeypatch.setattr(device, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(device, "_GROUPS", tmp_path)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=HOST))
    assert device.free_bytes(torch.device("cpu")) == free


@pytest.mark.gpu
def test_a_pytorch_without_its_private_stream_handle_finds_the_same():
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert device._public_stream_handle(0) == device.stream_handle(0) == stream.cuda_stream


@pytest.mark.gpu
def test_the_wait_is_for_the_current_stream():
    gpu = device.select_device("cuda")
    for stream in (torch.cuda.default_stream(), torch.cuda.Stream(), torch.cuda.Stream()):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(50_000_000)
            device.synchronize(gpu)
            assert stream.query()
