"""Runs the Python blocks of the README and the manual, each page as one program."""

import re

import pytest

from tests.support.parts import need_device, need_kernels, need_module
from tests.support.processes import ROOT, run_python


def program_in(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.M))


PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if program_in(page)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_runs(page, tmp_path, monkeypatch):
    need_device("opencl:1")
    program = program_in(page)
    if "pyopencl" in program:
        need_kernels("opencl:0")
    for module in re.findall(r"^(?:import|from) (\w+)", program, re.M):
        need_module(module)
    (tmp_path / "page.py").write_text(program)
    monkeypatch.chdir(tmp_path)

    run_python("import runpy; runpy.run_path('page.py', run_name='__main__')")


def test_readme_lists_every_page():
    linked = set(re.findall(r"\]\((docs/\w+\.md)", (ROOT / "README.md").read_text()))

    assert linked == {str(page.relative_to(ROOT)) for page in ROOT.glob("docs/*.md")}


def test_ci_runs_the_readmes_test_command():
    command = (ROOT / ".ci/run").read_text().splitlines()[-1]

    assert f"```sh\n{command}\n```" in (ROOT / "README.md").read_text()
