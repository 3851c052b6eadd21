"""tests/gpu.sh runs offline, so it must carry what our projects need."""

import re
import shlex

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.packaging.projects import PROJECTS, read
from tests.support.processes import ROOT

LISTS = re.findall(
    r"^(?:carried|builders)=\((.*?)\)", (ROOT / "tests/gpu.sh").read_text(), re.M | re.S
)
CARRIED = {canonicalize_name(Requirement(text).name) for text in shlex.split(" ".join(LISTS))}


@pytest.mark.parametrize("name", ["", "_cpu", "_gpu", "_cuda", "_rocm", "_opencl"])
def test_every_requirement_but_numpy_is_carried(name):
    project = read(PROJECTS[f"storage_core{name}"])
    texts = project["project"]["dependencies"] + project["build-system"]["requires"]
    needed = {canonicalize_name(Requirement(text).name) for text in texts}
    assert {name for name in needed - CARRIED if not name.startswith("storage-core")} <= {"numpy"}
