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
