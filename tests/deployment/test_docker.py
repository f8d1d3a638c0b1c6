"""The compose file and the image's build context."""

import tomllib
from pathlib import Path

import pytest

from tests.deployment.files import COMPOSE_SECRETS, compose
from tests.deployment.programs import ROOT


@pytest.mark.parametrize("name", COMPOSE_SECRETS)
def test_no_secret_has_a_default(name):
    with pytest.raises(AssertionError, match=f"{name} is missing a value"):
        compose(secrets=COMPOSE_SECRETS | {name: ""})


def test_ports_are_published_on_loopback_alone():
    ports = {
        name: [port["host_ip"] for port in service.get("ports", ())]
        for name, service in compose().items()
    }
    assert ports == {"redis": []} | {
        name: ["127.0.0.1"] for name in ("sextus", "prometheus", "grafana")
    }


def test_each_mounted_file_exists():
    volumes = [each for service in compose().values() for each in service.get("volumes", ())]
    files = [Path(each["source"]) for each in volumes if each["type"] == "bind"]
    assert files
    assert [each for each in files if not each.is_file()] == []


def test_the_gpu_override_builds_the_cuda_stage_and_asks_for_a_gpu():
    server = compose("compose.gpu.yaml")["sextus"]
    dockerfile = Path(server["build"]["context"], server["build"]["dockerfile"])
    assert f" AS {server['build']['args']['DEVICE']}\n" in dockerfile.read_text()
    (device,) = server["deploy"]["resources"]["reservations"]["devices"]
    assert device["capabilities"] == ["gpu"]


def test_the_build_context_holds_what_the_wheel_needs_and_nothing_else():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    needed = project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    needed += ["constraints.txt", "pyproject.toml", "LICENSE", project["project"]["readme"]]
    first, *rules = (ROOT / ".dockerignore").read_text().split()
    assert first == "*"
    assert {rule[1:] for rule in rules if rule.startswith("!")} == set(needed)
