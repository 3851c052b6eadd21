"""Our declarations of CuPy's API against real CuPy. Needs no GPU."""

import ast
import ctypes.util
import inspect
import re
from pathlib import Path

import pytest

from tests.support.cuda_simulator import Simulator
from tests.support.parts import need_module
from tests.support.processes import run_python

cupy_api = need_module("storage_core_gpu.runtime.cupy_api")

PACKAGES = [cupy_api, need_module("storage_core_cuda"), need_module("storage_core_rocm")]
SOURCES = {path for package in PACKAGES for path in Path(package.__file__).parent.glob("*.py")}
MODULES = {
    "runtime": cupy_api.Runtime,
    "driver": cupy_api.Driver,
    "compiler": cupy_api.Compiler,
    "nvrtc": cupy_api.Nvrtc,
}


def functions_of(protocol):
    return [name for name in vars(protocol) if not name.startswith("_")]


FUNCTIONS = [(part, name) for part in MODULES for name in functions_of(MODULES[part])]


@pytest.fixture(scope="module")
def real():
    return need_module("cupy.cuda")


def declared(function):
    return [name for name in inspect.signature(function).parameters if name != "self"]


def cupy_parameters(function):
    """Map each parameter to whether it is required. Cython puts the signature in the docstring."""
    if inspect.isfunction(function):
        text = str(inspect.signature(function))
    else:
        text = function.__doc__.splitlines()[0]
    parameters = {}
    for parameter in filter(None, re.search(r"\((.*)\)", text)[1].split(", ")):
        name, _, default = parameter.partition("=")
        parameters[name.split()[-1]] = not default
    return {name: needed for name, needed in parameters.items() if name not in ("self", "cls")}


def assert_callable_as(ours, theirs):
    names, parameters = declared(ours), cupy_parameters(theirs)
    assert list(parameters)[: len(names)] == names
    assert not any(list(parameters.values())[len(names) :])


@pytest.mark.parametrize(("part", "name"), FUNCTIONS)
def test_function_takes_the_same_arguments_in_cupy_and_the_simulator(real, part, name):
    ours = getattr(MODULES[part], name)
    assert_callable_as(ours, getattr(getattr(real, part), name))
    assert declared(getattr(getattr(Simulator(), part), name)) == declared(ours)


def test_classes_take_the_same_arguments_in_cupy(real):
    assert_callable_as(cupy_api.Stream.from_external, real.Stream.from_external)
    assert_callable_as(cupy_api.Module.load, real.Module.load)
    assert_callable_as(cupy_api.Module.get_function, real.Module.get_function)
    assert "non_blocking" in cupy_parameters(real.Stream.__init__)
    assert real.Stream.null.__cuda_stream__() == (0, real.Stream.null.ptr) == (0, 0)
    attributes = real.runtime.PointerAttributes(1, 0, 0, 2)
    assert (attributes.device, attributes.type) == (1, 2)


def test_constants_have_the_same_values_in_cupy_and_the_simulator(real):
    names = [name for name, kind in cupy_api.Runtime.__annotations__.items() if kind == "int"]
    simulated = Simulator().runtime
    assert "memcpyHostToDevice" in names
    assert {name: getattr(simulated, name) for name in names} == {
        name: getattr(real.runtime, name) for name in names
    }


@pytest.mark.parametrize("status", [status for status in cupy_api.Status if status])
def test_status_code_means_what_we_call_it(real, status):
    name = "cudaError" + status.name.title().replace("_", "")
    with pytest.raises(real.runtime.CUDARuntimeError, match=f"^{name}:") as caught:
        real.runtime.check_status(status)
    assert caught.value.status == status


def test_plugin_reaches_cupy_only_through_what_is_declared():
    for path in SOURCES - {Path(cupy_api.__file__)}:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert not re.search(r"\bcupy\b", ast.unparse(node)), path
            if isinstance(node, ast.Attribute):
                protocol = MODULES.get(ast.unparse(node.value).rpartition(".")[2].lstrip("_"))
                if protocol:
                    assert node.attr in [*functions_of(protocol), *protocol.__annotations__], path


def test_devices_command_says_in_one_line_that_there_is_no_driver(real):
    if ctypes.util.find_library("cuda") or real.runtime.driverGetVersion():
        pytest.skip("this machine has a driver")
    output = run_python("""
        import storage_core as sc
        from storage_core._cli import main

        assert not main(["devices"])
        assert not sc.backends()["cuda"].available
        assert sc.zeros(2).tolist() == [0, 0]
    """)
    (line,) = [line for line in output.stdout.splitlines() if "NVIDIA" in line]
    assert line.endswith("no NVIDIA driver, or one too old for this CuPy")
    assert "Traceback" not in output.stderr


@pytest.mark.parametrize(
    ("failure", "reason"),
    [
        ("ModuleNotFoundError('no cupy', name='cupy')", "CuPy is not installed"),
        (r"ImportError('\n=====\nFailed:\n  libcudart\n=====')", "(Failed: libcudart)"),
    ],
)
def test_missing_or_broken_cupy_gives_one_line_that_names_the_extras(tmp_path, failure, reason):
    (tmp_path / "cupy.py").write_text(f"raise {failure}")
    program = "import storage_core as sc; print(sc.backends()['cuda'].reason)"
    (line,) = run_python(program, path=[tmp_path]).stdout.splitlines()
    assert reason in line
    assert "'cuda13'" in line
