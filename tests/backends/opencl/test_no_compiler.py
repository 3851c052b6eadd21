"""A device whose driver builds no kernels still works, and a fault in our own text still raises."""

import gc
import json
import warnings

import numpy as np
import pytest

import storage_core as sc
from storage_core._cli import main
from tests.support.parts import missing, need_kernels, need_module
from tests.support.processes import run_python

cl = need_module("pyopencl")
plugin = need_module("storage_core_opencl")

VALUES = np.linspace(-7e4, 7e4, 35, dtype="float32").reshape(5, 7) / 3


@pytest.fixture
def fresh(device, install_backend):
    """Give a device on which nothing has been built yet."""
    return f"{install_backend(plugin.OpenCLBackend)}:0"


@pytest.fixture
def spoil(fresh, monkeypatch):
    """Give a function that spoils the chosen programs for the real compiler, and lists them."""

    def spoil(is_chosen):
        make_program, spoiled = cl.Program, []

        def make(context, source):
            if context == sc.runtime(fresh) and is_chosen(source):
                spoiled.append(source)
                source = "#error spoiled by the test\n"
            return make_program(context, source)

        monkeypatch.setattr(cl, "Program", make)
        return spoiled

    return spoil


def test_it_warns_once_and_gives_the_same_bits(fresh, spoil):
    builds = spoil(lambda source: True)
    tensor = sc.astensor(VALUES, device=fresh)
    with pytest.warns(RuntimeWarning, match=r"builds no kernels \(.+\).*apt install") as caught:
        assert tensor.to(dtype="float16").tobytes() == VALUES.astype("float16").tobytes()
    assert len(caught) == 1
    builds.clear()
    with warnings.catch_warnings(action="error"):
        assert tensor.to(dtype="bfloat16").tobytes() == VALUES.astype("bfloat16").tobytes()
        assert tensor.T.contiguous().storage.tobytes() == VALUES.T.tobytes()
    assert builds == []


def test_the_failed_build_keeps_no_storage_alive(fresh, spoil):
    spoil(lambda source: True)
    gc.disable()
    try:
        with pytest.warns(RuntimeWarning, match="builds no kernels"):
            sc.full(2, 3, "float32", fresh).to(dtype="float16")
        assert sc.memory_stats(fresh).allocated_bytes == 0
    finally:
        gc.enable()


def test_a_driver_with_no_compiler_at_all_is_named_as_the_cause(fresh, monkeypatch):
    def refuse(*_, **__):
        code = cl.status_code.COMPILER_NOT_AVAILABLE
        raise cl.RuntimeError(cl._cl._ErrorRecord(routine="clBuildProgram", code=code, msg=""))

    monkeypatch.setattr(cl.Program, "build", refuse)
    with pytest.warns(RuntimeWarning, match=r"\(COMPILER_NOT_AVAILABLE\)"):
        assert sc.full(2, 3, "float32", fresh).to(dtype="float16").tolist() == [3, 3]


def test_a_fault_in_our_own_kernel_text_stays_an_error(fresh, spoil):
    need_kernels(fresh)
    spoil(lambda source: "trivial" not in source)
    for _ in range(2):
        with pytest.raises(sc.BackendError, match="spoiled by the test"):
            sc.astensor(VALUES, device=fresh).to(dtype="float16")


def test_the_list_of_devices_shows_it(fresh, spoil, capsys):
    spoil(lambda source: True)
    main(["devices", "--json"])
    problem = json.loads(capsys.readouterr().out)[fresh[:-2]]["devices"][0]["compiler_problem"]
    assert "builds no kernels" in problem
    main(["devices"])
    assert problem in capsys.readouterr().out.split(fresh)[1].splitlines()[2]


def test_listing_and_copying_build_nothing(fresh, monkeypatch):
    monkeypatch.delattr(cl, "Program")
    assert sc.Device(fresh) in sc.devices()
    assert sc.full(2, 3, "int8", fresh).clone().tolist() == [3, 3]


def test_pocl_works_when_its_compiler_really_fails(device):
    if "Portable" not in sc.runtime(device).devices[0].platform.name:
        missing("only PoCL takes build flags from the environment")
    program = """
        import storage_core as sc
        for _ in range(2):
            assert sc.full(2, 3, "float32", "opencl").to(dtype="float16").tolist() == [3, 3]
    """
    flags = {"POCL_EXTRA_BUILD_FLAGS": "-Dkernel=@", "PYTHONWARNINGS": "always::RuntimeWarning"}
    assert run_python(program, env=flags).stderr.count("The driver builds no kernels") == 1
