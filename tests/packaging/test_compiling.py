"""The core installs with a C compiler or without one, and compiled code never hides an edit."""

import shutil

import pytest

from storage_core._base import build
from tests.support.parts import missing
from tests.support.processes import ROOT, run_python


@pytest.mark.install
@pytest.mark.parametrize(
    ("compiler", "report"), [("cc", "The core is compiled."), ("no-such-cc", "was not compiled")]
)
def test_the_core_is_compiled_where_it_can_be(environment, checkout, tmp_path, compiler, report):
    del environment.variables["STORAGE_CORE_PURE_PYTHON"]
    unoptimized = tmp_path / "cc"  # It builds much sooner.
    unoptimized.write_text('#!/bin/sh\nexec cc "$@" -O0\n')
    unoptimized.chmod(0o755)
    environment.variables["CC"] = str(tmp_path / compiler)
    environment.install(checkout)
    assert report in environment.run("storage-core", "devices")
    assert environment.run_quickstart() == {"cpu"}


@pytest.mark.install
def test_a_compiler_that_fails_stops_the_build_and_names_the_switch(environment, checkout):
    del environment.variables["STORAGE_CORE_PURE_PYTHON"]
    environment.variables["CC"] = "false"
    with pytest.raises(AssertionError, match="set STORAGE_CORE_PURE_PYTHON=1"):
        environment.install(checkout)


@pytest.mark.parametrize("name", ["_api/storage.py", "_memory/view.pxd"])
def test_an_edited_source_replaces_its_compiled_module_only_in_a_checkout(tmp_path, name):
    if not build.IS_COMPILED:
        missing(f"the core is {build.DESCRIPTION}")
    copy = shutil.copytree(ROOT / "storage_core", tmp_path / "storage_core")
    program = f"""
        import sys
        sys.path.insert(0, {str(tmp_path)!r})
        from storage_core._api import storage as _storage
        from storage_core._base import build
        print(build.DESCRIPTION, _storage.__file__.endswith(".py"))
    """
    with (copy / name).open("a") as source:
        source.write("# An edit.\n")
    assert run_python(program).stdout == "compiled False\n"
    shutil.copy(ROOT / "hatch_compile.py", tmp_path)
    assert run_python(program).stdout.endswith(
        f"{name} has changed: reinstall to compile it True\n"
    )
