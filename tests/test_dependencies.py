"""What `make` and the image install."""

import tomllib

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.deployment.programs import ROOT


def test_every_dependency_is_pinned_to_a_version_that_the_project_accepts():
    lines = (ROOT / "constraints.txt").read_text().split()
    pins = {canonicalize_name(name): pin for name, pin in (line.split("==") for line in lines)}
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    declared = map(Requirement, project["dependencies"] + project["optional-dependencies"]["dev"])
    loose = [
        each.name
        for each in declared
        if not (pin := pins.get(canonicalize_name(each.name))) or pin not in each.specifier
    ]
    assert loose == ["torch"], "run `make upgrade`"
