"""Exchanges that end the process when they go wrong, each in a process of its own."""

import numpy as np
import pytest

from tests.support.parts import need_device, need_module
from tests.support.processes import run_python

# Freed memory is overwritten and checked, so that a stale pointer shows.
CHECKED = {"PYTHONDEVMODE": "1", "PYTHONWARNINGS": "ignore"}


def test_torch_survives_a_reversed_tensor():
    need_module("torch")
    run_python("""
        import numpy as np, pytest, torch, storage_core as sc

        array = np.arange(6).reshape(2, 3)[::-1, ::-1]
        assert torch.from_dlpack(sc.astensor(array)).tolist() == array.tolist()
        with pytest.raises(BufferError):
            torch.from_dlpack(sc.astensor(array), copy=False)
    """)


def test_torch_survives_opencl_memory():
    need_module("torch")
    need_device("opencl:0")
    run_python("""
        import pytest, torch, storage_core as sc

        storage = sc.full(4, 7, device="opencl:0")
        with pytest.raises(BufferError):
            torch.from_dlpack(storage)
        assert torch.from_dlpack(storage.cpu()).tolist() == [7] * 4
    """)


def test_numpy_takes_a_bfloat16_capsule_or_raises_its_own_error_and_the_memory_is_freed():
    program = """
        import numpy as np, storage_core as sc

        try:
            print(np.from_dlpack(sc.full(2, 1.5, "bfloat16")).tolist())
        except (RuntimeError, BufferError) as error:
            print(error)
            assert not sc.memory_stats("cpu").allocated_bytes
        assert not sc.memory_stats("cpu").allocated_bytes
    """
    knows_bfloat16 = np.lib.NumpyVersion(np.__version__) >= "2.5.0"
    expected = "[1.5, 1.5]" if knows_bfloat16 else "Unsupported dtype in DLTensor."
    assert run_python(program, env=CHECKED).stdout.strip() == expected


def test_exports_and_imports_can_be_dropped_while_an_exception_is_pending():
    program = """
        import numpy as np, storage_core as sc

        def old(): return sc.zeros(9).__dlpack__()
        def new(): return sc.zeros(9).__dlpack__(max_version=(1, 0))
        def taken(): return np.from_dlpack(sc.zeros(9))
        def returned(): return sc.from_dlpack(taken())

        try:
            [old(), new(), taken(), returned(), sc.from_dlpack(np.zeros(9)), 1 / 0]
        except ZeroDivisionError:
            print(sc.memory_stats("cpu").allocated_bytes)
    """
    result = run_python(program, env=CHECKED)
    assert (result.stdout, result.stderr) == ("0\n", "")


@pytest.mark.parametrize("library", ["numpy", "torch", "jax.numpy"])
def test_an_export_survives_its_storage_and_an_exit_inside_a_cycle(library):
    need_module(library)
    program = f"""
        import {library} as library
        import storage_core as sc

        export = library.from_dlpack(sc.full(1024, 7))
        for _ in range(50):
            sc.zeros(1024)
        sc.empty_cache()
        assert export.tolist() == [7] * 1024

        cycle = [export, sc.from_dlpack(export), sc.from_dlpack(library.asarray([1.0]))]
        cycle += [sc.zeros(4).__dlpack__(), cycle]
        del export
    """
    assert "Exception" not in run_python(program, env={"PYTHONMALLOC": "debug"}).stderr
