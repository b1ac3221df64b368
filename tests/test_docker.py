"""What the linters of `.ci/fleet` cannot know about the container files."""

import re
from pathlib import Path

import pytest
import yaml

DOCKER = Path(__file__).resolve().parents[1] / "docker"


@pytest.mark.parametrize(("device", "manifest"), [("gpu", "replicas.yaml"), ("cpu", "builder.yaml")])
def test_the_compilers_caches_are_writable_in_the_image_and_on_a_read_only_root(device, manifest):
    image = (DOCKER / f"Dockerfile.{device}").read_text()
    pod = next(yaml.safe_load_all((DOCKER / "kubernetes" / manifest).read_text()))["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    assert container["image"] == f"adframe:{device}"
    scratch = {volume["name"] for volume in pod["volumes"] if "emptyDir" in volume}
    mounted = {
        one["mountPath"] for one in container["volumeMounts"] if one["name"] in scratch and not one.get("readOnly")
    }
    for variable in ("CUPY_CACHE_DIR", "NUMBA_CACHE_DIR"):
        parent = re.search(rf"{variable}=(/\w+)/", image)[1]
        assert f"install -d -m 1777 {parent}" in image
        assert parent in mounted


def test_whatever_listens_on_every_address_needs_the_api_token():
    for name in ("Dockerfile.cpu", "Dockerfile.gpu", "kubernetes/kustomization.yaml"):
        assert "ADFRAME_REQUIRE_API_TOKEN=true" in (DOCKER / name).read_text()
    replica = yaml.safe_load((DOCKER / "compose.yaml").read_text())["services"]["replica"]
    assert replica["environment"]["ADFRAME_API_TOKEN"].startswith("${ADFRAME_API_TOKEN:?")


def test_the_proxys_buffers_are_bounded():
    text = (DOCKER / "haproxy.cfg").read_text()
    connections, size = (int(re.search(rf"(?m)^ +{key} (\d+)", text)[1]) for key in ("maxconn", "tune.bufsize"))
    assert connections * 2 * size <= 2**30
